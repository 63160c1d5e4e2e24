"""Runs functions on several ranks of this machine, for programs that torchrun or mpirun did not start."""

import faulthandler
import gc
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from typing_extensions import Self

Result = TypeVar("Result")

LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

_MPS_CONTROL = "nvidia-cuda-mps-control"
_START_SECONDS = 120.0
_EXIT_SECONDS = 5.0
_STACK_DUMP_SECONDS = 0.2


class Rank(NamedTuple):
    """The first argument of a launched function."""

    group: dist.ProcessGroup
    rank: int
    size: int
    device: torch.device


class RankError(RuntimeError):
    """Ranks raised, died or did not finish. The message has a traceback from each."""


def use_device(device_type: str, local_rank: int) -> torch.device:
    """Makes this rank's GPU the current one. Ranks take the visible GPUs in turn."""
    if device_type == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Runs an MPS daemon, without which processes take turns on a GPU. Yields the environment for its clients."""
    with TemporaryDirectory(prefix="mps-pipe-") as pipes, TemporaryDirectory(prefix="mps-log-") as logs:
        environment = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": pipes, "CUDA_MPS_LOG_DIRECTORY": logs}
        # Thread shares overlap, and kernels that wait for each other would deadlock in them.
        environment.pop("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)
        # This shell stops the daemon when its input closes, which happens even if we are killed.
        stop = ["sh", "-c", f"read line; echo quit | timeout 30 {_MPS_CONTROL}"]
        with subprocess.Popen(stop, stdin=subprocess.PIPE, env=environment, start_new_session=True):
            subprocess.run([_MPS_CONTROL, "-d"], env=environment, check=True, timeout=_START_SECONDS)
            # The daemon has applied this list, and its clients number the GPUs that are left.
            environment.pop("CUDA_VISIBLE_DEVICES", None)
            yield environment


@contextmanager
def _rank_environment(size: int, device_type: str) -> Iterator[dict[str, str]]:
    needs_mps = device_type == "cuda" and size > torch.cuda.device_count()
    if needs_mps and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        if shutil.which(_MPS_CONTROL):
            with private_mps() as environment:
                yield environment
            return
        warnings.warn(f"{_MPS_CONTROL} was not found: ranks that share a GPU will take turns, slowly", stacklevel=2)
    yield dict(os.environ)


def _serve(pipe: Connection, rank: int, size: int, device_type: str, folder: Path, environment: dict[str, str]) -> None:
    """A rank's process: answers each request with (result, traceback) until the pipe closes."""
    os.environ.clear()
    os.environ.update(environment | LOOPBACK_ONLY)
    faulthandler.enable()
    gc.freeze()  # A collection would otherwise copy every page that the fork server shares with us.
    torch.set_num_threads(1)
    device = use_device(device_type, rank)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
    groups: dict[int, Any] = {size: dist.group.WORLD}
    with (folder / f"stack{rank}").open("w") as stack, suppress(EOFError, ConnectionError, KeyboardInterrupt):
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        while True:
            ranks, request = pipe.recv()
            if ranks not in groups:
                groups[ranks] = dist.new_group(list(range(ranks)))
            if rank < ranks:
                pipe.send_bytes(_answer(request, Rank(groups[ranks], rank, ranks, device)))


def _answer(request: bytes, rank: Rank) -> bytes:
    try:
        function, args, kwargs = pickle.loads(request)
        result = function(rank, *args, **kwargs)
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        return pickle.dumps((result, None))
    except BaseException:  # Test frameworks fail with exceptions outside `Exception`.
        return pickle.dumps((None, traceback.format_exc()))


def _ready(rank: Rank) -> None:
    dist.barrier(rank.group)


class LocalRanks:
    """Long-lived processes, joined in a gloo group on loopback, that run the functions sent to them.

    Where they share a GPU they run under a private MPS daemon, unless `CUDA_MPS_PIPE_DIRECTORY` names one already.

    Args:
        size: The number of processes.
        device_type: "cpu" or "cuda".
        grace: Seconds that the other ranks get to finish once one has failed.
        preload: Modules to import once, before the processes are forked.
    """

    def __init__(self, size: int, device_type: str = "cpu", *, grace: float = 2.0, preload: Sequence[str] = ()) -> None:
        if size < 1:
            raise ValueError(f"size is {size}; expected at least 1")
        if device_type not in ("cpu", "cuda"):
            raise ValueError(f"device_type is {device_type!r}; expected 'cpu' or 'cuda'")
        if device_type == "cuda" and torch.cuda.device_count() == 0:
            raise ValueError("device_type is 'cuda', but PyTorch sees no GPU")
        self.size = size
        self._grace = grace
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", __name__, *preload])
        with ExitStack() as cleanup:
            self._cleanup = cleanup
            self._folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="expertway-")))
            environment = cleanup.enter_context(_rank_environment(size, device_type))
            cleanup.callback(self._end_processes)
            for rank in range(size):
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = (theirs, rank, size, device_type, self._folder, environment)
                    process = context.Process(target=_serve, args=arguments, daemon=True)
                    process.start()
                self._pipes.append(ours)
                self._processes.append(process)
            self.run(_ready, timeout=_START_SECONDS)
            self._cleanup = cleanup.pop_all()

    @property
    def closed(self) -> bool:
        """True after `close`, and after a run in which a rank died or did not finish."""
        return not self._processes

    def run(
        self,
        function: Callable[..., Result],
        /,
        *args: Any,
        ranks: int | None = None,
        timeout: float = math.inf,
        **kwargs: Any,
    ) -> list[Result]:
        """Calls a module-level `function(Rank, *args, **kwargs)` on the first `ranks` processes, by default all.

        Returns each rank's result, or raises `RankError`.
        """
        ranks = self.size if ranks is None else ranks
        if self.closed:
            raise RankError("the ranks have been closed")
        if not 1 <= ranks <= self.size:
            raise ValueError(f"ranks is {ranks}; expected 1 to {self.size}")
        request = pickle.dumps((function, args, kwargs))
        # Every process hears of every request, because all must take part in creating a group.
        for pipe in self._pipes:
            with suppress(ConnectionError):  # A dead rank is reported with the answers.
                pipe.send((ranks, request))
        results, failures = self._collect(ranks, time.monotonic() + timeout)
        if failures:
            raise RankError("\n".join(f"--- rank {rank} of {ranks} {text}" for rank, text in failures.items()))
        return results

    def _collect(self, ranks: int, deadline: float) -> tuple[list[Any], dict[int, str]]:
        """Failures are in order of arrival, so that the cause comes before its effects."""
        results: list[Any] = [None] * ranks
        failures: dict[int, str] = {}
        waiting: dict[Any, int] = {pipe: rank for rank, pipe in enumerate(self._pipes[:ranks])}
        died = False
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in wait(list(waiting), None if math.isinf(left) else left):
                rank = waiting.pop(pipe)
                try:
                    results[rank], error = pickle.loads(self._pipes[rank].recv_bytes())
                    if error:
                        failures[rank] = f"raised:\n{error}"
                except (EOFError, ConnectionError):
                    self._processes[rank].join(_EXIT_SECONDS)
                    failures[rank], died = f"died with exit code {self._processes[rank].exitcode}", True
            if failures:
                deadline = min(deadline, time.monotonic() + self._grace)
        for rank in waiting.values():
            failures[rank] = f"did not finish:\n{self._kill_with_stack(rank)}"
        if waiting or died:
            self.close()
        return results, failures

    def _kill_with_stack(self, rank: int) -> str:
        process, stack = self._processes[rank], self._folder / f"stack{rank}"
        if process.pid is not None and process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(_STACK_DUMP_SECONDS)
            process.kill()
        return stack.read_text() if stack.exists() else "it was still starting"

    def _end_processes(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes:
            process.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.join()
        self._pipes, self._processes = [], []

    def close(self) -> None:
        """Ends the processes and the MPS daemon."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

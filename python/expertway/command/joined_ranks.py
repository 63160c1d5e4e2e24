"""Runs steps on ranks that a launcher started, as `LocalRanks` does on its own, and names any rank that is missing.

Answers travel through a store rather than the group, so that they arrive even when a collective has broken.
"""

import faulthandler
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from expertway.command.job import LOOPBACK, Job
from expertway.command.outcome import UsageError, named_ranks
from expertway.launch import LOOPBACK_ONLY, Rank, RankError, use_device

Result = TypeVar("Result")

# A step can make several waits, each of which may last the timeout and then say whom it waited for.
WAITS_PER_STEP = 3

_STEP_THREAD = "expertway step"
_GRACE_SECONDS = 2.0
_LAG_SECONDS = 6.0  # By which rank 0 may begin a step later than another rank.
_BUSY_POLL_SECONDS = 0.5  # Seldom, so as not to disturb a step that is being timed.
_IDLE_POLL_SECONDS = 0.01


def has_stuck_step() -> bool:
    return any(thread.name == _STEP_THREAD for thread in threading.enumerate())


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=_STEP_THREAD, daemon=True)
    thread.start()
    return thread


def _host_from_mpi(timeout: float) -> str:
    # MPI's calls take no timeout and can hold the interpreter's lock, so only this can end them.
    faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
    try:
        from mpi4py import MPI

        return str(MPI.COMM_WORLD.bcast(socket.gethostname()))
    except (ImportError, RuntimeError):
        raise UsageError(
            "the ranks are on several hosts, and do not know that of rank 0. Install mpi4py, or pass it to all of "
            "them, as in `mpirun -x MASTER_ADDR=host`"
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()


class JoinedRanks:
    """Every process makes the same calls. They meet in the first `run`."""

    def __init__(self, job: Job, device_type: str, timeout: float) -> None:
        self.size = job.size
        self._job, self._device_type, self._timeout = job, device_type, timeout
        self._host = job.host or _host_from_mpi(timeout)
        self._server: Store | None = None
        self._store: Store | None = None
        self._prefix = ""
        self._steps = 0

    def run(self, function: Callable[..., Result], /, *args: Any, timeout: float) -> list[Result]:
        """Calls `function(Rank, *args)`, whose result must survive JSON. Returns all ranks', or raises `RankError`."""
        if self._store is None:
            self._meet()
        return self._step(lambda: function(self._rank(), *args), timeout, "did not finish")

    def close(self) -> None:
        if self._store is not None:
            with suppress(RankError):
                self._with_store(self._leave, self._timeout)
        if dist.is_initialized() and not has_stuck_step():
            dist.destroy_process_group()

    def _leave(self) -> None:
        """No rank leaves before rank 0 has reported, since a launcher ends the job at the first failing exit."""
        assert self._store is not None
        if self._job.rank == 0:
            self._store.set("reported", "")
            self._wait([f"left/{rank}" for rank in range(1, self.size)], _GRACE_SECONDS)
        else:
            self._wait(["reported"], self._timeout)
            self._store.set(f"left/{self._job.rank}", "")

    def _with_store(self, talk: Callable[[], Result], timeout: float) -> Result:
        """Whatever their timeout, the store's calls wait for ever on a host that is connected but silent."""
        outcome: Future[Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(talk())
            except Exception as error:
                outcome.set_exception(error)

        thread = _start(run)
        thread.join(timeout + _GRACE_SECONDS)
        place = f"{self._host}:{self._job.port}"
        if thread.is_alive():
            self._store = None
            raise RankError(f"rank 0 is silent at {place}. If another program has that port, set MASTER_PORT")
        try:
            return outcome.result()
        except dist.DistError:
            self._store = None
            raise RankError(f"rank 0 has gone from {place}") from None

    def _rank(self) -> Rank:
        assert dist.group.WORLD is not None
        torch.set_num_threads(1)
        device = use_device(self._device_type, self._job.local_rank)
        return Rank(dist.group.WORLD, self._job.rank, self.size, device)

    def _connect(self) -> Store:
        """A connection serves one call at a time, so each thread has its own."""
        store = TCPStore(self._host, self._job.port, timeout=timedelta(seconds=self._timeout))
        return PrefixStore(self._prefix, store)

    def _serve(self) -> None:
        try:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server((LOOPBACK, self._job.port)).detach() if self._job.one_host else None
            self._server = TCPStore(
                self._host, self._job.port, is_master=True, wait_for_workers=False, master_listen_fd=listener
            )
        except (OSError, dist.DistError) as error:
            raise RankError(f"rank 0 cannot listen on port {self._job.port}; set MASTER_PORT: {error}") from None

    def _await_server(self) -> None:
        """The store's own retries would outlast the timeout, and print a stack for each."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return socket.create_connection((self._host, self._job.port), self._timeout).close()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RankError(
                        f"rank 0 did not answer at {self._host}:{self._job.port} within {self._timeout:g} s ({error}). "
                        "If it is on another host, or a firewall is in the way, set MASTER_ADDR and MASTER_PORT"
                    ) from None
                time.sleep(10 * _IDLE_POLL_SECONDS)

    def _meet(self) -> None:
        if self._job.one_host:
            os.environ.update({**LOOPBACK_ONLY, **os.environ})
        if self._job.rank == 0 and not self._job.served:
            self._serve()
        self._await_server()
        self._store = self._with_store(self._enrol, self._timeout)
        self._step(lambda: None, self._timeout, "did not arrive")
        self._step(self._form_group, self._timeout + _GRACE_SECONDS, "could not connect to the others")

    def _enrol(self) -> Store:
        """A launcher's store may have served an earlier command, so each has keys of its own."""
        self._prefix = f"expertway/{self._connect().add(f'expertway/commands/{self._job.rank}', 1)}"
        return self._connect()

    def _form_group(self) -> None:
        store, timeout = PrefixStore("group", self._connect()), timedelta(seconds=self._timeout)
        dist.init_process_group("gloo", store=store, rank=self._job.rank, world_size=self.size, timeout=timeout)

    def _step(self, work: Callable[[], Any], timeout: float, lateness: str) -> list[Any]:
        """The work has a thread of its own, so that this one can give up on a call that never returns."""
        self._steps += 1
        step = f"step{self._steps}"
        thread = _start(lambda: self._answer(step, work))
        results, failure = self._with_store(
            lambda: self._verdict(step, thread, timeout, lateness), timeout + _LAG_SECONDS
        )
        if failure:
            raise RankError(failure)
        thread.join(_GRACE_SECONDS)
        return list(results)

    def _verdict(self, step: str, thread: threading.Thread, timeout: float, lateness: str) -> Any:
        """Rank 0 decides for all."""
        assert self._store is not None
        if self._job.rank == 0:
            self._store.set(step, json.dumps(self._collect(step, thread, timeout, lateness)))
        elif not self._wait([step], timeout + _LAG_SECONDS, thread):
            raise RankError(f"rank 0 {lateness} within {timeout:g} s")
        return json.loads(self._store.get(step))

    def _answer(self, step: str, work: Callable[[], Any]) -> None:
        try:
            answer = json.dumps((work(), None))
        except Exception:
            answer = json.dumps((None, traceback.format_exc()))
        with suppress(dist.DistError):  # The wait for the verdict finds that rank 0 has gone.
            self._connect().set(f"{step}/{self._job.rank}", answer)

    def _collect(self, step: str, thread: threading.Thread, timeout: float, lateness: str) -> tuple[list[Any], str]:
        """Failures are in order of arrival, so that the cause comes before its effects."""
        assert self._store is not None
        results: dict[int, Any] = {}
        failures = []
        began = time.monotonic()
        deadline = began + timeout
        while len(results) < self.size and time.monotonic() < deadline:
            self._pause(thread)
            for rank in range(self.size):
                if rank not in results and self._store.check([f"{step}/{rank}"]):
                    results[rank], error = json.loads(self._store.get(f"{step}/{rank}"))
                    # A long step ends on all ranks together, so a dead one need not be given all of its time.
                    deadline = min(deadline, time.monotonic() + WAITS_PER_STEP * self._timeout)
                    if error:
                        failures.append(f"--- rank {rank} of {self.size} raised:\n{error}")
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if missing := set(range(self.size)) - set(results):
            failures.insert(0, f"{named_ranks(missing)} of {self.size} {lateness} within {deadline - began:.0f} s")
        return [results.get(rank) for rank in range(self.size)], "\n".join(failures)

    def _wait(self, keys: list[str], timeout: float, thread: threading.Thread | None = None) -> bool:
        assert self._store is not None
        deadline = time.monotonic() + timeout
        while keys and not self._store.check(keys):
            if time.monotonic() > deadline:
                return False
            self._pause(thread)
        return True

    @staticmethod
    def _pause(thread: threading.Thread | None) -> None:
        if thread is not None and thread.is_alive():
            thread.join(_BUSY_POLL_SECONDS)
        else:
            time.sleep(_IDLE_POLL_SECONDS)

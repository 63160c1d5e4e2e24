"""The ranks of a subcommand, whoever starts them."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from subprocess import SubprocessError
from typing import Any, NoReturn, TypeVar

import torch
from tqdm import tqdm
from typing_extensions import Self

import expertway
from expertway.command.job import find_job
from expertway.command.joined_ranks import WAITS_PER_STEP, JoinedRanks
from expertway.command.limits import require_within_limits
from expertway.command.outcome import UsageError, printable
from expertway.launch import LocalRanks, Rank, RankError

Result = TypeVar("Result")

LOST_RANK_ADVICE = (
    "Read the named rank's own output, and check that every rank runs the same command in the same environment. Raise "
    "--timeout if it is only slow. If hosts cannot connect, set GLOO_SOCKET_IFNAME to an interface that they share."
)


def _enter_node(rank: Rank, nodes: int) -> None:
    os.environ["EXPERTWAY_NODE"] = str(rank.rank * nodes // rank.size)


def _device_type(wanted: str | None) -> str:
    if wanted == "cpu":
        return wanted
    built, seen = expertway.built_with_cuda(), torch.cuda.is_available()
    if wanted == "cuda" and not (built and seen):
        cause = "Expertway was built without its CUDA kernels" if seen else "PyTorch sees no GPU"
        raise UsageError(f"--device is cuda, but {cause}; `expertway doctor` without --device says what to do")
    return "cuda" if built and seen else "cpu"


class Ranks:
    """They start, or meet, in the first `run`. Only the process that `reports` prints anything."""

    def __init__(self, args: Namespace) -> None:
        self._job = job = find_job()
        self._nodes: int | None = args.nodes
        self._ranks: LocalRanks | JoinedRanks | None = None
        self.timeout: float = args.timeout
        self.device_type = _device_type(args.device)
        self.launcher = job.launcher if job else "expertway"
        self.reports = job is None or job.rank == 0
        gpus = torch.cuda.device_count() if self.device_type == "cuda" else 0
        self.size: int = job.size if job else args.ranks or max(2, gpus, args.nodes or 0)
        if args.ranks not in (None, self.size):
            raise UsageError(f"--ranks is {args.ranks}, but {self.launcher} started {self.size}; leave it out")
        if self.size < (args.nodes or 0):
            raise UsageError(f"--nodes is {args.nodes}, but there are only {self.size} ranks")
        require_within_limits(ranks=self.size)

    def run(self, function: Callable[..., Result], *args: Any, waits: float = WAITS_PER_STEP) -> list[Result]:
        """Each rank's result of `function(Rank, *args)`. Raises `RankError`, at the latest after `waits` timeouts."""
        if self._ranks is None:
            if self._job:
                self._ranks = JoinedRanks(self._job, self.device_type, self.timeout)
            else:
                self._ranks = self._start()
            if self._nodes:
                self.run(_enter_node, self._nodes)
        return self._ranks.run(function, *args, timeout=waits * self.timeout)

    def _start(self) -> LocalRanks:
        try:
            return LocalRanks(self.size, self.device_type, preload=["expertway.command.main"])
        except SubprocessError as error:
            raise RankError(f"MPS did not start for the ranks that share a GPU; give fewer --ranks: {error}") from None

    def mention_loss(self, error: RankError) -> None:
        """Rank 0 may be the one that is missing, so the others say a line too."""
        if self._job and not self.reports:
            print(f"expertway, rank {self._job.rank}: {printable(str(error).splitlines()[0])}", file=sys.stderr)

    def progress(self, steps: int) -> "tqdm[NoReturn]":
        """On a terminal's standard error."""
        shape = "{desc:<32} {bar:30} {n_fmt}/{total_fmt} [{elapsed}]"
        return tqdm(total=steps, desc="Starting", bar_format=shape, leave=False, disable=None if self.reports else True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ranks is not None:
            self._ranks.close()

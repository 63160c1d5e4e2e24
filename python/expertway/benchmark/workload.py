"""The inputs of one benchmark case, and the check that comes before any library is timed on them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

from expertway._native import expert_range
from expertway.benchmark.formats import Format, dequantize, quantize
from expertway.benchmark.timing import settle, time_calls
from expertway.group import as_group
from expertway.launch import Rank

Received = TypeVar("Received")

DECODE_TOKENS = 512  # Up to here sizes are static and calls are replayed from a graph, as servers do.
DECODE_CAPACITY = 128
PREFILL_ALIGNMENT = 128
TOLERANCE = 2e-2
FP8_COMBINE_TOLERANCE = 6e-2

# slabs: BF16 in, cast on the way, weighted combine. slabs-late: the same, with weights given only to combine.
# slabs-split: the same again, as two halves per call and summed at home, which is how deep_ep's hooks run.
# grouped and compact: FP8 rows with scales, unweighted combine.
Mode = Literal["slabs", "slabs-late", "slabs-split", "grouped", "compact"]


@dataclass(frozen=True)
class Case:
    mode: Mode
    ranks: int = 4
    sms: int = 32
    tokens: int = 128
    hidden: int = 7168
    experts: int = 256
    topk: int = 8
    skew: float = 0.0
    fp8: bool = True  # Otherwise dispatch moves BF16.
    format: Format = "fp8"  # What stands in for FP8. Only Expertway's own workload has the others.
    combine: Literal["bf16", "fp8"] = "bf16"  # On the link. Likewise.

    @property
    def decode(self) -> bool:
        return self.tokens <= DECODE_TOKENS

    @property
    def max_tokens(self) -> int | None:
        return max(self.tokens, DECODE_CAPACITY) if self.decode else None

    @property
    def alignment(self) -> int:
        return PREFILL_ALIGNMENT if self.mode == "grouped" and not self.decode else 1

    def experts_of(self, rank: int) -> range:
        return range(*expert_range(self.experts, self.ranks, rank))


class WrongResultError(AssertionError):
    """Raised on all ranks alike, so that their group stays usable."""


def make_inputs(rank: Rank, case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, expert ids and weights. All ranks agree on which experts the skew favours."""
    appeal = case.skew * torch.randn(case.experts, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(rank.rank)
    x = torch.randn(case.tokens, case.hidden, device=rank.device).bfloat16()
    logits = torch.randn(case.tokens, case.experts, device=rank.device) + appeal.to(rank.device)
    best, ids = logits.topk(case.topk, sorted=False)
    return x, ids, best.softmax(-1)


def require_everywhere(rank: Rank, problem: str) -> None:
    """Collective. Raises if any rank has a problem."""
    for peer, theirs in enumerate(as_group(rank.group).all_gather(problem.encode())):
        if theirs:
            raise WrongResultError(f"rank {peer}: {theirs.decode()}")


def require_close(rank: Rank, name: str, actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """Collective."""
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    wrong = (~(errors <= tolerance)).nonzero().flatten().tolist()
    problem = f"{name}: {len(wrong)} tokens are wrong; token {wrong[0]} by {errors[wrong[0]]:.3g}" if wrong else ""
    require_everywhere(rank, problem)


def _signature(owner: Tensor) -> Tensor:
    """What an expert (or a rank) multiplies by. Neighbours differ widely, so a misplaced row fails the check."""
    return 1 + (owner * 37 % 101) / 25


class Workload(ABC, Generic[Received]):
    """One library's calls on a case's inputs."""

    def __init__(self, rank: Rank, case: Case) -> None:
        self.rank, self.case = rank, case
        self.x, self.ids, self.weights = make_inputs(rank, case)
        self.scales: Tensor | None
        self.rows, self.scales = quantize(self.x, case.format) if case.fp8 else (self.x, None)
        self.graphed = case.decode and rank.device.type == "cuda"
        self.y = torch.empty(0)

    @abstractmethod
    def dispatch(self) -> Received: ...

    @abstractmethod
    def combine(self, received: Received) -> Tensor:
        """Takes `self.y` home."""

    @abstractmethod
    def rows_of(self, received: Received) -> tuple[Tensor, Tensor | None]:
        """The rows and their scales."""

    @abstractmethod
    def spans_of(self, received: Received) -> list[tuple[int, int]]:
        """Each local expert's first row and count, with slabs counted end to end. Not asked of compact rows."""

    def synchronize(self) -> None:
        settle(self.rank)

    def round_trip(self) -> Tensor:
        """The experts are left out: their output from `check` serves every trip."""
        return self.combine(self.dispatch())

    def check(self) -> Tensor:
        """Makes one trip through stand-in experts and returns its output."""
        settle(self.rank)
        received = self.dispatch()
        self.synchronize()
        self.y = self._run_experts(received)
        settle(self.rank)
        out = self.combine(received)
        self.synchronize()
        expected = dequantize(self.rows, self.scales) * self._expected_factors()[:, None]
        tolerance = FP8_COMBINE_TOLERANCE if self.case.combine == "fp8" else TOLERANCE
        require_close(self.rank, str(self.case), out, expected, tolerance)
        return out

    def measure(self) -> dict[str, list[float]]:
        """Checks, then gives this rank's samples."""
        self.check()
        samples = time_calls(self.rank, self.round_trip, self.graphed)[0]
        self.synchronize()
        return {"round_trip_us": samples}

    def _run_experts(self, received: Received) -> Tensor:
        x, scales = self.rows_of(received)
        if self.case.mode == "compact":
            return (dequantize(x, scales) * _signature(torch.tensor(self.rank.rank))).bfloat16()
        y = torch.empty((*x.shape[:-1], self.case.hidden), dtype=torch.bfloat16, device=self.rank.device)
        rows, results = x.flatten(0, -2), y.flatten(0, -2)
        scales = None if scales is None else scales.flatten(0, -2)
        for expert, (first, count) in zip(self.case.experts_of(self.rank.rank), self.spans_of(received), strict=True):
            mine = slice(first, first + count)
            restored = dequantize(rows[mine], None if scales is None else scales[mine])
            results[mine] = restored * _signature(torch.tensor(expert))
        return y

    def _expected_factors(self) -> Tensor:
        if self.case.mode != "compact":
            return (_signature(self.ids) * (1 if self.case.mode == "grouped" else self.weights)).sum(1)
        held = [self.case.experts_of(rank) for rank in range(self.rank.size)]
        visited = torch.stack([((self.ids >= each.start) & (self.ids < each.stop)).any(1) for each in held], 1)
        return (visited * _signature(torch.arange(self.rank.size, device=self.rank.device))).sum(1)

"""The inputs and calls of one benchmark case, and the check that comes before its timing."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import expertway
from expertway.launch import Rank
from timing import settle

DECODE_TOKENS = 512  # Up to here sizes are static and calls are replayed from a graph, as servers do.
DECODE_CAPACITY = 128
PREFILL_ALIGNMENT = 128
SCALE_GROUP = 128
TOLERANCE = 2e-2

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

    @property
    def decode(self) -> bool:
        return self.tokens <= DECODE_TOKENS


def make_inputs(rank: Rank, case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, expert ids and weights. All ranks agree on which experts the skew favours."""
    appeal = case.skew * torch.randn(case.experts, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(rank.rank)
    x = torch.randn(case.tokens, case.hidden, device=rank.device).bfloat16()
    logits = torch.randn(case.tokens, case.experts, device=rank.device) + appeal.to(rank.device)
    best, ids = logits.topk(case.topk, sorted=False)
    return x, ids, best.softmax(-1)


def require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    wrong = (~(errors <= TOLERANCE)).nonzero().flatten().tolist()
    if wrong:
        raise AssertionError(f"{name}: {len(wrong)} tokens are wrong; token {wrong[0]} by {errors[wrong[0]]:.3g}")


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.float().abs().view(len(x), -1, SCALE_GROUP).amax(-1) / 448
    return (x / scales.repeat_interleave(SCALE_GROUP, 1)).to(torch.float8_e4m3fn), scales


def _dequantize(rows: Tensor, scales: Tensor) -> Tensor:
    return rows.float() * scales.repeat_interleave(SCALE_GROUP, 1)


def _signature(owner: Tensor) -> Tensor:
    """What an expert (or a rank) multiplies by. Neighbours differ widely, so a misplaced row fails the check."""
    return 1 + (owner * 37 % 101) / 25


class Workload:
    def __init__(self, rank: Rank, case: Case, exchange: expertway.Exchange) -> None:
        self.rank, self.case, self.exchange = rank, case, exchange
        self.x, self.ids, self.weights = make_inputs(rank, case)
        rows, scales = _quantize(self.x)
        self.sent = _dequantize(rows, scales)
        self.dispatch_weights = None if case.mode in ("slabs-late", "slabs-split") else self.weights
        self.dispatch_options: expertway.DispatchOptions
        self.combine_options: expertway.CombineOptions = {}
        if case.mode == "compact":
            self.x, self.dispatch_options = rows, {"layout": "compact", "scales": scales}
        elif case.mode == "grouped":
            self.x, self.dispatch_options = (
                rows,
                {"scales": scales, "alignment": 1 if case.decode else PREFILL_ALIGNMENT},
            )
            self.combine_options = {"weighted": False}
        else:
            self.dispatch_options = {"layout": "slabs", "quantize": "fp8", "column_major_scales": True}
            if case.mode == "slabs-late":
                self.combine_options = {"topk_weights": self.weights}
            elif case.mode == "slabs-split":
                self.combine_options = {"topk_weights": self.weights, "sum": "at_home"}
        self.y = torch.empty(0)

    def dispatch(self) -> expertway.Batch:
        if self.case.mode == "slabs-split":
            return self.exchange.send_dispatch(self.x, self.ids, **self.dispatch_options).receive()
        return self.exchange.dispatch(self.x, self.ids, self.dispatch_weights, **self.dispatch_options)

    def combine(self, batch: expertway.Batch) -> Tensor:
        if self.case.mode == "slabs-split":
            return self.exchange.send_combine(self.y, batch, **self.combine_options).receive()
        return self.exchange.combine(self.y, batch, **self.combine_options)

    def round_trip(self) -> Tensor:
        """The experts are left out: row order is repeatable, so their output from `check` serves every trip."""
        return self.combine(self.dispatch())

    def check(self) -> Tensor:
        """Makes one trip through stand-in experts and returns its output."""
        settle(self.rank)
        batch = self.dispatch()
        self.exchange.synchronize()
        settle(self.rank)
        self.y = self._run_experts(batch)
        settle(self.rank)
        out = self.combine(batch)
        self.exchange.synchronize()
        settle(self.rank)
        require_close(str(self.case), out, self.sent * self._expected_factors()[:, None])
        return out

    def _run_experts(self, batch: expertway.Batch) -> Tensor:
        assert batch.scales is not None
        if self.case.mode == "compact":
            return (_dequantize(batch.x, batch.scales) * _signature(torch.tensor(self.rank.rank))).bfloat16()
        y = torch.empty(batch.x.shape, dtype=torch.bfloat16, device=self.rank.device)
        rows, scales, results = (each.flatten(0, -2) for each in (batch.x, batch.scales, y))
        spans = zip(self.exchange.local_experts(), batch.offsets.tolist(), batch.counts.tolist(), strict=False)
        for expert, first, count in spans:
            mine = slice(first, first + count)
            results[mine] = _dequantize(rows[mine], scales[mine]) * _signature(torch.tensor(expert))
        return y

    def _expected_factors(self) -> Tensor:
        if self.case.mode != "compact":
            return (_signature(self.ids) * (1 if self.case.mode == "grouped" else self.weights)).sum(1)
        held = [self.exchange.local_experts(rank) for rank in range(self.rank.size)]
        visited = torch.stack([((self.ids >= each.start) & (self.ids < each.stop)).any(1) for each in held], 1)
        return (visited * _signature(torch.arange(self.rank.size, device=self.rank.device))).sum(1)

"""Expertway's calls in each benchmark mode."""

from typing import Any

import torch
from torch import Tensor

from expertway.batch import Batch
from expertway.benchmark.formats import global_scale_on
from expertway.benchmark.timing import time_calls
from expertway.benchmark.workload import Case, Workload, require_everywhere
from expertway.debug.casts import untiled
from expertway.exchange import Exchange
from expertway.launch import Rank
from expertway.options import CombineOptions, DispatchOptions


def exchange_for(rank: Rank, case: Case, **config: Any) -> Exchange:
    return Exchange(
        rank.group, experts=case.experts, max_tokens=case.max_tokens, device=rank.device, sms=case.sms, **config
    )


class ExchangeWorkload(Workload[Batch]):
    def __init__(self, rank: Rank, case: Case, exchange: Exchange) -> None:
        super().__init__(rank, case)
        self.exchange = exchange
        self.graphed = self.graphed and not exchange.debug  # Debug mode refuses a capture.
        self.dispatch_weights = None if case.mode in ("slabs-late", "slabs-split") else self.weights
        self.dispatch_options: DispatchOptions
        self.combine_options: CombineOptions = {}
        if case.mode == "compact":
            self.x, self.dispatch_options = self.rows, {"layout": "compact", "scales": self.scales}
        elif case.mode == "grouped":
            self.x, self.dispatch_options = self.rows, {"scales": self.scales, "alignment": case.alignment}
            self.combine_options = {"weighted": False}
        else:
            self.dispatch_options = {"layout": "slabs"}
            if case.format == "nvfp4":
                scale = global_scale_on(rank.device)
                self.dispatch_options.update({"quantize": "nvfp4", "global_scale": scale, "tiled_scales": True})
            elif case.fp8:
                self.dispatch_options.update({"quantize": case.format, "column_major_scales": True})
            if case.mode == "slabs-late":
                self.combine_options = {"topk_weights": self.weights}
            elif case.mode == "slabs-split":
                self.combine_options = {"topk_weights": self.weights, "sum": "at_home"}
        if case.combine == "fp8":
            self.combine_options["quantize"] = "fp8"

    def dispatch(self) -> Batch:
        if self.case.mode == "slabs-split":
            return self.exchange.send_dispatch(self.x, self.ids, **self.dispatch_options).receive()
        return self.exchange.dispatch(self.x, self.ids, self.dispatch_weights, **self.dispatch_options)

    def combine(self, received: Batch) -> Tensor:
        if self.case.mode == "slabs-split":
            return self.exchange.send_combine(self.y, received, **self.combine_options).receive()
        return self.exchange.combine(self.y, received, **self.combine_options)

    def rows_of(self, received: Batch) -> tuple[Tensor, Tensor | None]:
        if received.scales is not None and self.dispatch_options.get("tiled_scales"):
            return received.x, untiled(received.scales)[:, : received.x.shape[1]]
        return received.x, received.scales

    def spans_of(self, received: Batch) -> list[tuple[int, int]]:
        return list(zip(received.offsets.tolist(), received.counts.tolist(), strict=False))

    def synchronize(self) -> None:
        self.exchange.synchronize()
        super().synchronize()

    def measure(self) -> dict[str, list[float]]:
        """Row order is repeatable, so the last timed trip is checked too."""
        checked = self.check()
        dispatch = time_calls(self.rank, self.dispatch, self.graphed)[0]
        round_trip, last = time_calls(self.rank, self.round_trip, self.graphed)
        eager = time_calls(self.rank, self.round_trip, False)[0] if self.graphed else round_trip
        self.synchronize()
        differs = not torch.equal(last, checked)
        require_everywhere(self.rank, f"{self.case}: a timed trip differs from the checked one" if differs else "")
        return {"dispatch_us": dispatch, "round_trip_us": round_trip, "eager_round_trip_us": eager}

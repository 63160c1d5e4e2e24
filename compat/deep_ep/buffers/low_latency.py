"""V1's low-latency mode: slabs of a static size, and weights given at combine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deep_ep import _nvfp4, _overlap
from deep_ep._arguments import Rows, edit_count, join_rows, refuse
from deep_ep.buffers.exchanging import ExchangingBuffer
from deep_ep.buffers.handles import LowLatencyHandle
from deep_ep.utils.event import EventOverlap
from expertway import InvalidArgumentError
from expertway.options import CombineOptions

Hook = Callable[[], None] | None

_BOTH_FLAGS = "async_finish and return_recv_hook are both set; choose one"
_WAIT_COSTS = "the time spent waiting for each rank"


class LowLatencyMode(ExchangingBuffer):
    # The keyword-only arguments are those of DeepEP's branches. Most mean nothing without `use_nvfp4` or `overlap`.

    _combine_inputs: dict[tuple[int, int, int], Tensor]

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
        topk_weights: Tensor | None = None,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Returns a slab of rows per local expert, the rows in each, the handle, the event and the hook."""
        if dispatch_wait_recv_cost_stats is not None or topk_weights is not None:
            refuse(_WAIT_COSTS, dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
            refuse("weights in a low-latency dispatch", topk_weights=topk_weights)
        if async_finish and return_recv_hook:
            raise InvalidArgumentError(_BOTH_FLAGS)
        exchange, max_tokens = self._exchange, num_max_dispatch_tokens_per_rank
        split = async_finish or return_recv_hook
        cast: dict[str, Any] = {}
        if use_nvfp4:
            cast = _nvfp4.options(x_global_scale, use_ue8m0_for_sf)
        elif use_fp8:
            scale_format = "ue8m0" if use_ue8m0 else "pow2" if round_scale else None
            cast = {"quantize": "fp8", "scale_format": scale_format, "column_major_scales": True}
        sent: Any = (exchange.send_dispatch if split else exchange.dispatch)(
            x,
            topk_idx,
            layout="slabs",
            experts=num_experts,
            max_tokens=max_tokens,
            capacity=exchange.size * max_tokens,
            expert_load=cumulative_local_expert_recv_stats,
            **cast,
        )
        event, hook = self._streams.finish(sent, return_recv_hook) if split else (EventOverlap(), None)
        rows, scales, _, _, routing = sent.result if split else sent
        handle = LowLatencyHandle(routing, topk_idx, max_tokens, x.shape[1])
        received = _nvfp4.views(rows, scales, use_ue8m0_for_sf) if use_nvfp4 else join_rows(rows, scales)
        return received, routing.counts, handle, event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns each token's weighted sum, the event and the hook. With `use_logfmt` the rows travel as FP8."""
        if combine_wait_recv_cost_stats is not None:
            refuse(_WAIT_COSTS, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        if zero_copy:
            x = self._filled_combine_input(handle)
        if topk_idx is not handle.topk_idx or edit_count(topk_idx) != handle.topk_edits:
            topk_weights = _without_dropped(topk_weights, topk_idx)
        options: CombineOptions = {"topk_weights": topk_weights, "out": out}
        if overlap:
            options.update(
                _overlap.options(
                    handle.routing, src_signals, src_signal_expect_value, comp_signal, block_m, threshold, num_sms
                )
            )
        if use_logfmt:
            options["quantize"] = "fp8"
        if not (async_finish or return_recv_hook):
            return self._exchange.combine(x, handle.routing, **options), EventOverlap(), None
        if async_finish and return_recv_hook:
            raise InvalidArgumentError(_BOTH_FLAGS)
        # To sum on the experts' ranks, the send half would have to wait for the homes' weights.
        options["sum"] = "at_home"
        pending = self._exchange.send_combine(x, handle.routing, **options)
        event, hook = self._streams.finish(pending, return_recv_hook)
        return pending.result, event, hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The bfloat16 slabs that a combine with `zero_copy` reads. Expertway reads any tensor in place as well."""
        if handle.shape not in self._combine_inputs:
            with torch.inference_mode(False):  # It outlives the caller's mode.
                slabs = torch.empty(handle.shape, dtype=torch.bfloat16, device=self._exchange.device)
            self._combine_inputs[handle.shape] = slabs
        return self._combine_inputs[handle.shape]

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """No call leaves anything to clean. This only reports an earlier failure, or masks absent ranks."""
        if self._exchange.carry_on:
            self._exchange.barrier()
        else:
            self._exchange.check()

    def destroy(self) -> None:
        super().destroy()
        self._combine_inputs.clear()

    def _filled_combine_input(self, handle: LowLatencyHandle) -> Tensor:
        if handle.shape not in self._combine_inputs:
            raise InvalidArgumentError("zero_copy is set, but get_next_low_latency_combine_buffer was not called")
        return self._combine_inputs[handle.shape]


def _without_dropped(topk_weights: Tensor, topk_idx: Tensor) -> Tensor:
    """The handle fixes the routing, but a caller may still drop a choice by setting its id to -1."""
    if topk_idx.shape != topk_weights.shape:
        raise InvalidArgumentError(
            f"topk_idx has shape {list(topk_idx.shape)}; expected that of topk_weights, {list(topk_weights.shape)}"
        )
    return topk_weights.masked_fill(topk_idx < 0, 0)

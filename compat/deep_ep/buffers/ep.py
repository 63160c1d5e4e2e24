"""DeepEP 2.5's `EPBuffer`: `ElasticBuffer` with other signatures, and results that can be deferred to a wait."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from deep_ep import comm
from deep_ep._arguments import Bias, Rows
from deep_ep.buffers.allocator import BufferAllocator, requested_storage
from deep_ep.buffers.base import Device
from deep_ep.buffers.handles import EPHandle
from deep_ep.buffers.redundant import RedundantExperts
from deep_ep.buffers.v2 import V2Buffer
from deep_ep.utils.event import Event, EventOverlap
from expertway import DispatchOptions, InvalidArgumentError

__all__ = ["EPBuffer", "EPHandle"]

Epilogue = Callable[[], tuple[Any, ...]]


class EPBuffer(V2Buffer, RedundantExperts):
    """With `defer_epilogue` a call returns only its event. See `ElasticBuffer` for what the arguments do."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: Device = None,
    ) -> None:
        request = requested_storage("lb_allocation_plan_or_num_bytes", lb_allocation_plan_or_num_bytes)
        super().__init__(
            group,
            num_bytes=num_bytes,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            num_gpu_timeout_secs=num_gpu_timeout_secs,
            explicitly_destroy=explicitly_destroy,
            device=device,
        )
        self._reserve_slots(request)

    barrier = comm.barrier

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns the rows, their local ids (None if expanded), their weights, the handle and the event."""
        plan = self._plan_dispatch(
            x, topk_idx, cumulative_local_expert_recv_stats, num_experts, num_max_tokens_per_rank, expert_alignment,
            num_sms, handle, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf,
        )  # fmt: skip
        arguments = (plan, topk_weights, handle, do_handle_copy)
        if defer_epilogue:
            return self._defer(self._start_dispatch, arguments, previous_event, async_with_compute_stream)
        return self._streams.run(self._dispatch, arguments, previous_event, async_with_compute_stream)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns each token's unweighted sum, each choice's entry of `topk_weights`, and the event."""
        arguments = (x, handle, topk_weights, bias, num_sms)
        if defer_epilogue:
            return self._defer(self._start_combine, arguments, previous_event, async_with_compute_stream)
        return self._streams.run(self._combine, arguments, previous_event, async_with_compute_stream)

    def _defer(
        self,
        start: Callable[..., Epilogue],
        arguments: tuple[Any, ...],
        previous_event: Event | None,
        asynchronous: bool,
    ) -> EventOverlap:
        """Runs `start` on the communication stream, and what it returns at the event's first wait."""
        if not asynchronous:
            raise InvalidArgumentError("defer_epilogue needs async_with_compute_stream")
        epilogue, event = self._streams.run(lambda *given: (start(*given),), arguments, previous_event, True)

        def finish() -> tuple[Any, ...]:
            results = epilogue()
            self._streams.share((arguments, results))
            return results

        event.register_hook_after_wait(finish)
        return event

    def _start_dispatch(
        self, plan: tuple[Tensor, Any, DispatchOptions], weights: Tensor | None, handle: EPHandle | None, copy_ids: bool
    ) -> Epilogue:
        rows, route, options = plan
        if not options.get("exact"):
            results = self._dispatch(plan, weights, handle, copy_ids)
            return lambda: results
        # The receive half blocks the host for the counts.
        pending = self._exchange.send_dispatch(rows, route, weights, **options)
        return lambda: self._dispatched(pending.receive(), plan, handle, copy_ids)

    def _start_combine(self, x: Tensor, handle: EPHandle, weights: Tensor | None, bias: Bias, num_sms: int) -> Epilogue:
        if bias is None:
            results = self._combine(x, handle, weights, bias, num_sms)
            return lambda: results
        # The caller may still write the bias, which the receive half reads.
        options = self._plan_combine(handle, weights, bias, num_sms)
        pending = self._exchange.send_combine(x, handle.routing, **options)
        return lambda: (pending.receive(), options.get("out_values"))

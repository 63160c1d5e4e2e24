"""DeepEP 2.1's `ElasticBuffer`."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from deep_ep._arguments import Bias, Rows
from deep_ep._streams import wait_for
from deep_ep.buffers.agrs import AllGatherMethods
from deep_ep.buffers.base import Device
from deep_ep.buffers.engram import EngramMethods
from deep_ep.buffers.handles import EPHandle
from deep_ep.buffers.pp import PipelineMethods
from deep_ep.buffers.v2 import V2Buffer
from deep_ep.utils.event import Event, EventOverlap

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(V2Buffer, EngramMethods, PipelineMethods, AllGatherMethods):
    """Serves calls of any shape, always in the order that `deterministic` asks for.

    `num_gpu_timeout_secs` bounds every wait for a peer. Across nodes, tokens go directly to each rank unless both
    `allow_hybrid_mode` and `allow_multiple_reduction` are set. The sizes, and the arguments that tune DeepEP's
    transport, have no effect. `device` is an addition: by default the current GPU if there is one, else the CPU.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: Device = None,
    ) -> None:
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
        self.num_cpu_bytes = num_cpu_bytes

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Later work on the current stream starts once every rank has reached its barrier."""
        self._barrier(use_comm_stream, with_cpu_sync)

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
        previous_event_before_epilogue: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Returns the rows, their local ids (None if expanded), their weights, the handle and the event."""
        plan = self._plan_dispatch(
            x, topk_idx, cumulative_local_expert_recv_stats, num_experts, num_max_tokens_per_rank, expert_alignment,
            num_sms, handle, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf,
        )  # fmt: skip
        if previous_event_before_epilogue is not None:
            self._wait_before_epilogue(previous_event_before_epilogue, async_with_compute_stream)
        arguments = (plan, topk_weights, handle, do_handle_copy)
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
        previous_event_before_epilogue: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum, each choice's entry of `topk_weights`, and the event."""
        if previous_event_before_epilogue is not None:
            self._wait_before_epilogue(previous_event_before_epilogue, async_with_compute_stream)
        arguments = (x, handle, topk_weights, bias, num_sms)
        return self._streams.run(self._combine, arguments, previous_event, async_with_compute_stream)

    def _wait_before_epilogue(self, event: Event, asynchronous: bool) -> None:
        """The kernel that moves the rows also writes the outputs, so the whole call waits."""
        with self._streams.on_comm() if asynchronous else nullcontext():
            wait_for(event)

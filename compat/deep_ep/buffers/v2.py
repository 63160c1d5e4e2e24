"""What `ElasticBuffer` and `EPBuffer` share: the compact and grouped layouts, summed by column."""

from typing import Any

from torch import Tensor

from deep_ep._arguments import Bias, Rows, join_rows, split_rows
from deep_ep.buffers.base import Device
from deep_ep.buffers.handles import EPHandle, most_expanded_rows
from deep_ep.buffers.ranked import RankedBuffer
from deep_ep.utils.event import EventHandle
from expertway import DEFAULT_WINDOW_BYTES, Batch, CombineOptions, DispatchOptions, InvalidArgumentError, Routing

Dispatched = tuple[Rows, Tensor | None, Tensor | None, EPHandle]
"""The rows, their local ids (compact only), their weights and the handle."""


class V2Buffer(RankedBuffer):
    """See `ElasticBuffer` for what the arguments do."""

    def __init__(
        self,
        group: Any,
        *,
        num_bytes: int | None,
        num_max_tokens_per_rank: int,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        num_gpu_timeout_secs: float,
        explicitly_destroy: bool,
        device: Device,
    ) -> None:
        # A relay adds up its node's compact rows, which is one of the reductions that the second flag forbids.
        relay = allow_hybrid_mode and allow_multiple_reduction
        super().__init__(
            group,
            explicitly_destroy,
            device,
            num_gpu_timeout_secs,
            DEFAULT_WINDOW_BYTES,
            None if relay else "direct",
            allow_hybrid_mode=allow_hybrid_mode,
        )
        self.num_bytes = num_bytes or DEFAULT_WINDOW_BYTES
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)
        self._local_experts: dict[int, int] = {}

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Any batch streams through the default window."""
        return DEFAULT_WINDOW_BYTES

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 0,
        sm_write_gbs: float = 0,
    ) -> int:
        """Expertway's default budget, in DeepEP's multiples."""
        return max(self._exchange.sms // 4, 1) * 4

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """DeepEP's figure. The number of queue pairs has no effect here."""
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    def _plan_dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None,
        stats: Tensor | None,
        experts: int | None,
        max_tokens: int | None,
        alignment: int | None,
        num_sms: int,
        handle: EPHandle | None,
        host_wait: bool | None,
        expand: bool,
        zero_padding: bool,
        column_major_scales: bool,
    ) -> tuple[Tensor, Tensor | Routing, DispatchOptions]:
        """The rows, the ids or routing, and the options of the core's dispatch."""
        rows, scales = split_rows(x)
        options: DispatchOptions = {"sms": num_sms or (handle.num_sms if handle else self._exchange.sms)}
        if scales is not None:
            options["scales"] = scales
            if column_major_scales:
                options["column_major_scales"] = True
        if not expand:
            options["foreign_weights"] = True
        elif zero_padding:
            options["zero"] = "gaps"
        if handle is not None:
            if topk_idx is not None or stats is not None or host_wait:
                raise InvalidArgumentError(
                    "a handle fixes the routing, so topk_idx, cumulative_local_expert_recv_stats and do_cpu_sync must "
                    "be left out"
                )
            _check_agrees(
                handle,
                do_expand=bool(expand),
                num_experts=experts,
                num_max_tokens_per_rank=max_tokens,
                expert_alignment=alignment,
            )
            return rows, handle.routing, options
        if topk_idx is None or not experts:
            raise InvalidArgumentError("without a handle, dispatch needs topk_idx and num_experts")
        max_tokens = max_tokens or self.num_max_tokens_per_rank
        options["layout"] = "grouped" if expand else "compact"
        options["experts"] = experts
        options["max_tokens"] = max_tokens
        options["alignment"] = alignment
        options["expert_load"] = stats
        options["exact"] = exact = host_wait is None or bool(host_wait)
        if not exact:
            if not max_tokens:
                raise InvalidArgumentError("do_cpu_sync is false, so num_max_tokens_per_rank is needed to size outputs")
            capacity = self.num_ranks * max_tokens
            if expand:
                if experts not in self._local_experts:
                    self._local_experts[experts] = len(self._exchange.local_experts(experts=experts))
                capacity = most_expanded_rows(
                    capacity, topk_idx.shape[-1], self._local_experts[experts], alignment or 1
                )
            options["capacity"] = capacity
        return rows, topk_idx, options

    def _dispatch(
        self,
        plan: tuple[Tensor, Any, DispatchOptions],
        weights: Tensor | None,
        handle: EPHandle | None,
        copy_ids: bool,
    ) -> Dispatched:
        rows, route, options = plan
        return self._dispatched(self._exchange.dispatch(rows, route, weights, **options), plan, handle, copy_ids)

    def _dispatched(
        self, batch: Batch, plan: tuple[Tensor, Any, Any], handle: EPHandle | None, copy_ids: bool
    ) -> Dispatched:
        """A batch in DeepEP's form. A cached dispatch returns the handle that it was given."""
        rows, scales, weights, ids, routing = batch
        if handle is None:
            _, topk_idx, options = plan
            handle = EPHandle(
                routing, topk_idx, copy_ids, ids is None, options["max_tokens"], options["sms"], self.num_scaleout_ranks
            )
        return join_rows(rows, scales), ids, weights, handle

    def _plan_combine(self, handle: EPHandle, weights: Tensor | None, bias: Bias, num_sms: int) -> CombineOptions:
        at_home = handle.do_expand and not self.allow_multiple_reduction
        options: CombineOptions = {
            "weighted": False,
            "sum": "at_home" if at_home else "by_column",
            "sms": num_sms or handle.num_sms,
        }
        if bias is not None:
            options["bias"] = bias
        if weights is not None:
            options["values"] = weights
            options["out_values"] = self._weights_for(handle.routing)
        return options

    def _combine(
        self, x: Tensor, handle: EPHandle, weights: Tensor | None, bias: Bias, num_sms: int
    ) -> tuple[Tensor, Tensor | None]:
        options = self._plan_combine(handle, weights, bias, num_sms)
        return self._exchange.combine(x, handle.routing, **options), options.get("out_values")


def _check_agrees(handle: EPHandle, **arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and value != getattr(handle, name):
            raise InvalidArgumentError(f"{name} is {value}, but the handle was made with {getattr(handle, name)}")

"""DeepEP's counterpart of each benchmark mode, with its default configurations."""

import importlib
import sys
from abc import abstractmethod
from importlib.machinery import ExtensionFileLoader
from typing import Any, ClassVar

from torch import Tensor

from expertway.benchmark.workload import Case, Mode, Workload
from expertway.launch import Rank

_EXTENSIONS = ("deep_ep._C", "deep_ep_cpp")  # Of versions 2 and 1.
_NVLINK_RANKS = 8  # Beyond these, version 1 uses its kernels for several nodes.


class UnavailableError(Exception):
    """Says why DeepEP cannot take part."""


def real_deep_ep() -> Any:
    """Expertway's package of the same name has Python modules in place of DeepEP's extension."""
    try:
        module = importlib.import_module("deep_ep")
    except Exception as error:  # A broken installation raises all kinds.
        absent = isinstance(error, ModuleNotFoundError) and error.name == "deep_ep"
        raise UnavailableError("it is not installed" if absent else f"importing it failed: {error}") from None
    loaders = [getattr(sys.modules.get(name), "__loader__", None) for name in _EXTENSIONS]
    if not any(isinstance(loader, ExtensionFileLoader) for loader in loaders):
        raise UnavailableError("the installed deep_ep package is Expertway's own")
    return module


class DeepEpWorkload(Workload[Any]):
    api: ClassVar[str]

    def __init__(self, rank: Rank, case: Case, deep_ep: Any, group: Any) -> None:
        super().__init__(rank, case)
        self.sent = (self.rows, self.scales) if case.fp8 else self.rows
        self.ids = self.ids.to(getattr(deep_ep, "topk_idx_t", self.ids.dtype))
        self.capacity = case.max_tokens or case.tokens
        self.buffer = self.create_buffer(deep_ep, group)

    @abstractmethod
    def create_buffer(self, deep_ep: Any, group: Any) -> Any: ...

    def rows_of(self, received: Any) -> tuple[Tensor, Tensor | None]:
        return tuple(received[0]) if self.case.fp8 else (received[0], None)

    def spans_of(self, received: Any) -> list[tuple[int, int]]:
        raise TypeError(f"{self.api} has no rows by expert")


class _Version2(DeepEpWorkload):
    api = "V2"

    def create_buffer(self, deep_ep: Any, group: Any) -> Any:
        buffer_type = getattr(deep_ep, "ElasticBuffer", None) or deep_ep.EPBuffer
        return buffer_type(
            group,
            num_max_tokens_per_rank=self.capacity,
            hidden=self.case.hidden,
            num_topk=self.case.topk,
            use_fp8_dispatch=self.case.fp8,
            explicitly_destroy=True,
        )

    def dispatch(self) -> Any:
        return self.buffer.dispatch(
            self.sent,
            topk_idx=self.ids,
            topk_weights=self.weights,
            num_experts=self.case.experts,
            num_max_tokens_per_rank=self.capacity,
            expert_alignment=self.case.alignment,
            num_sms=self.case.sms,
            do_cpu_sync=not self.case.decode,
            do_expand=self.case.mode == "grouped",
        )

    def combine(self, received: Any) -> Tensor:
        out: Tensor = self.buffer.combine(self.y, received[3], num_sms=self.case.sms)[0]
        return out

    def spans_of(self, received: Any) -> list[tuple[int, int]]:
        ends = received[3].psum_num_recv_tokens_per_expert.tolist()
        firsts = [0, *(end + -end % self.case.alignment for end in ends)]
        return [(first, end - first) for first, end in zip(firsts, ends, strict=False)]


class _Normal(DeepEpWorkload):
    api = "V1 normal"

    def create_buffer(self, deep_ep: Any, group: Any) -> Any:
        ranks, row_bytes = self.rank.size, 2 * self.case.hidden
        # Only the kernels for one node have static sizes.
        static = self.case.decode and ranks <= _NVLINK_RANKS
        self.worst_tokens = self.case.tokens * ranks if static else 0
        self.graphed = self.graphed and static
        deep_ep.Buffer.set_num_sms(max(2, self.case.sms // 2 * 2))
        configs = deep_ep.Buffer.get_dispatch_config(ranks), deep_ep.Buffer.get_combine_config(ranks)
        nvlink = max(config.get_nvl_buffer_size_hint(row_bytes, ranks) for config in configs)
        rdma = [config.get_rdma_buffer_size_hint(row_bytes, ranks) for config in configs if ranks > _NVLINK_RANKS]
        return deep_ep.Buffer(group, nvlink, max(rdma, default=0), explicitly_destroy=True)

    def dispatch(self) -> Any:
        per_rank, per_node, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(self.ids, self.case.experts)
        return self.buffer.dispatch(
            self.sent,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=self.ids,
            topk_weights=self.weights,
            num_worst_tokens=self.worst_tokens,
        )

    def combine(self, received: Any) -> Tensor:
        out: Tensor = self.buffer.combine(self.y, received[4])[0]
        return out


class _LowLatency(DeepEpWorkload):
    api = "low-latency"

    def create_buffer(self, deep_ep: Any, group: Any) -> Any:
        case = self.case
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(self.capacity, case.hidden, case.ranks, case.experts)
        return deep_ep.Buffer(
            group, 0, size, low_latency_mode=True, num_qps_per_rank=case.experts // case.ranks, explicitly_destroy=True
        )

    def dispatch(self) -> Any:
        return self.buffer.low_latency_dispatch(
            self.x, self.ids, self.capacity, self.case.experts, use_fp8=self.case.fp8
        )

    def combine(self, received: Any) -> Tensor:
        out: Tensor = self.buffer.low_latency_combine(self.y, self.ids, self.weights, received[2])[0]
        return out

    def spans_of(self, received: Any) -> list[tuple[int, int]]:
        slab_rows = self.rows_of(received)[0].shape[1]
        return [(expert * slab_rows, count) for expert, count in enumerate(received[1].tolist())]


def counterpart(deep_ep: Any, mode: Mode) -> type[DeepEpWorkload]:
    """The newest of the installed version's interfaces that gives this layout."""
    if mode in ("grouped", "compact") and (hasattr(deep_ep, "ElasticBuffer") or hasattr(deep_ep, "EPBuffer")):
        return _Version2
    if mode == "grouped":
        raise UnavailableError("version 1 has no grouped layout; use --layout compact or --layout slabs")
    if not hasattr(deep_ep, "Buffer"):
        raise UnavailableError("this version has no slabs; use --layout grouped or --layout compact")
    return _Normal if mode == "compact" else _LowLatency

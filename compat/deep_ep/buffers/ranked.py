"""The attributes and functions by which the buffers of 2.1 and 2.5 describe their ranks."""

from typing import Any

from deep_ep.buffers.exchanging import ExchangingBuffer
from deep_ep.comm import get_logical_domain_size, get_physical_domain_size


class RankedBuffer(ExchangingBuffer):
    def __init__(self, *arguments: Any, allow_hybrid_mode: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.allow_hybrid_mode = allow_hybrid_mode
        self.rank_idx, self.num_ranks = self._exchange.rank, self._exchange.size
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self.rank_idx, self.num_scaleup_ranks)
        self.nccl_comm_handle = None

    def get_physical_domain_size(self) -> tuple[int, int]:
        return get_physical_domain_size(self)

    def get_logical_domain_size(self) -> tuple[int, int]:
        return get_logical_domain_size(self)

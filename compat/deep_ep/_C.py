"""The public names of DeepEP's native module."""

from deep_ep._arguments import topk_idx_t
from deep_ep._sizes import (
    Config,
    get_low_latency_rdma_size_hint,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
)
from deep_ep._sizes import get_num_allocation_alignment as get_elastic_buffer_alignment
from deep_ep._startup import is_sm90_compiled
from deep_ep.buffers.base import Runtime as Buffer
from deep_ep.utils.event import EventHandle

__all__ = [
    "Buffer",
    "Config",
    "EventHandle",
    "get_elastic_buffer_alignment",
    "get_low_latency_rdma_size_hint",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "is_sm90_compiled",
    "topk_idx_t",
]

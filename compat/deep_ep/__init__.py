"""DeepEP's interface on Expertway, with the names of versions 1.x, 2.1 and 2.5 together."""

from deep_ep import comm
from deep_ep._arguments import topk_idx_t
from deep_ep._sizes import Config, get_num_allocation_alignment, get_num_rdma_alignment, get_num_tma_alignment
from deep_ep._startup import check_nccl_so, find_cuda_home, init_jit
from deep_ep.buffers.allocator import BufferAllocator
from deep_ep.buffers.base import BufferBase
from deep_ep.buffers.bucket import BucketBuffer, BucketSession
from deep_ep.buffers.elastic import ElasticBuffer
from deep_ep.buffers.engram import EngramBuffer
from deep_ep.buffers.ep import EPBuffer
from deep_ep.buffers.handles import EPHandle
from deep_ep.buffers.legacy import Buffer
from deep_ep.buffers.pp import PPBuffer
from deep_ep.comm import destroy_all_managed_nccl_comm, get_logical_domain_size, get_physical_domain_size
from deep_ep.utils.event import EventHandle, EventOverlap

# The DeepEP release whose behaviour is followed.
__version__ = "2.1.0"

__all__ = [
    "BucketBuffer",
    "BucketSession",
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "EventHandle",
    "EventOverlap",
    "PPBuffer",
    "check_nccl_so",
    "comm",
    "destroy_all_managed_nccl_comm",
    "find_cuda_home",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "init_jit",
    "topk_idx_t",
]

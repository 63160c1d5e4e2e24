"""`Config`, and the size hints: they are the windows that Expertway allocates, not the sizes of DeepEP's layouts."""

from dataclasses import dataclass

from deep_ep._arguments import round_up
from expertway import DEFAULT_WINDOW_BYTES, InvalidArgumentError, window_bytes_for

# The low-latency hint is not told the top-k. A call with a larger one is still served, in more rounds.
_ASSUMED_TOPK = 8
_LARGEST_HINT = 512 << 20


@dataclass
class Config:
    """The SM budget of a normal-mode call. Expertway chooses its own chunk sizes."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        if self.num_sms < 0:
            raise InvalidArgumentError(f"num_sms is {self.num_sms}; expected at least 0")

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Any batch streams through the default window."""
        return DEFAULT_WINDOW_BYTES

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


def get_low_latency_rdma_size_hint(
    num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
) -> int:
    """A window in which the send half of a hooked call holds a whole batch of bfloat16 rows."""
    needed = window_bytes_for(num_ranks, num_max_dispatch_tokens_per_rank, 2 * hidden, min(num_experts, _ASSUMED_TOPK))
    return min(max(whole_allocation(needed), DEFAULT_WINDOW_BYTES), _LARGEST_HINT)


def low_latency_window(num_rdma_bytes: int) -> int:
    """A size beyond every hint of ours was worked out for DeepEP's layout, and says nothing of what we need."""
    return num_rdma_bytes if DEFAULT_WINDOW_BYTES < num_rdma_bytes <= _LARGEST_HINT else DEFAULT_WINDOW_BYTES


def whole_allocation(num_bytes: int) -> int:
    return round_up(num_bytes, get_num_allocation_alignment())


def get_num_allocation_alignment() -> int:
    return 2 << 20


def get_num_rdma_alignment() -> int:
    return 64


def get_num_tma_alignment() -> int:
    return 32

"""DeepEP 2.5's functions of a group or a buffer."""

from typing import Any

from deep_ep._domains import domains_of
from deep_ep.buffers.base import BufferBase


def barrier(
    buffer: BufferBase,
    wait_comm_stream: bool = True,
    with_cpu_sync: bool = False,
    sequential: bool = True,
    context_idx: int = 0,
) -> None:
    """Later work on the current stream starts once every rank of the buffer's group has reached its barrier."""
    buffer._barrier(wait_comm_stream, with_cpu_sync, context_idx)


def get_comm_stream(buffer: BufferBase) -> Any:
    return buffer.get_comm_stream()


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The nodes, and the ranks in this rank's. Collective for a group whose nodes are not yet known."""
    return (group._domains if isinstance(group, BufferBase) else domains_of(group)).physical()


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool | None = True) -> tuple[int, int]:
    """The scale-out and scale-up sizes. A buffer answers by its own `allow_hybrid_mode`."""
    if isinstance(group, BufferBase):
        return group._domains.logical(group.allow_hybrid_mode)
    return domains_of(group).logical(allow_hybrid_mode is None or allow_hybrid_mode)


def destroy_all_managed_nccl_comm() -> None:
    """Expertway creates no NCCL communicator."""

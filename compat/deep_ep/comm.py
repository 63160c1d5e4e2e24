"""DeepEP 2.5's functions of a group or a buffer."""

from typing import Any

from deep_ep.buffers.base import BufferBase
from expertway.group import as_group


def barrier(
    buffer: BufferBase, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
) -> None:
    buffer._barrier(with_cpu_sync)


def get_comm_stream(buffer: BufferBase) -> Any:
    return buffer.get_comm_stream()


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The nodes, and the ranks in each. An exchange spans one node."""
    return 1, as_group(group.group if isinstance(group, BufferBase) else group).size


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool | None = True) -> tuple[int, int]:
    """The scale-out and scale-up sizes, which within a node are the physical ones."""
    return get_physical_domain_size(group)


def destroy_all_managed_nccl_comm() -> None:
    """Expertway creates no NCCL communicator."""

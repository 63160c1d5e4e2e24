"""DeepEP 2.5's `BufferAllocator`."""

from typing import NamedTuple

from torch import Tensor

from deep_ep._sizes import get_num_allocation_alignment
from expertway import InvalidArgumentError, Plan

__all__ = ["BufferAllocator"]


class BufferAllocator(Plan):
    """Its tensors are meta tensors until it is given to a buffer. Every rank must allocate the same ones."""

    def __init__(self) -> None:
        self.alignment = get_num_allocation_alignment()
        super().__init__(self.alignment)

    @property
    def num_bytes(self) -> int:
        return self.nbytes

    @property
    def materialized(self) -> bool:
        return self.placed

    def materialize(self, storage: Tensor) -> None:
        if storage.nbytes < self.nbytes or storage.storage_offset() or not storage.is_contiguous():
            raise InvalidArgumentError(
                f"storage has {storage.nbytes} bytes, offset {storage.storage_offset()} and strides "
                f"{list(storage.stride())}; expected at least {self.nbytes} contiguous bytes at offset 0"
            )
        self.place(storage)


class StorageRequest(NamedTuple):
    plan: Plan
    spare_bytes: int

    @property
    def num_bytes(self) -> int:
        return self.plan.nbytes + self.spare_bytes


def requested_storage(name: str, plan_or_num_bytes: BufferAllocator | int) -> StorageRequest:
    if isinstance(plan_or_num_bytes, Plan):
        plan_or_num_bytes.require_unplaced()
        return StorageRequest(plan_or_num_bytes, 0)
    if not isinstance(plan_or_num_bytes, int) or plan_or_num_bytes < 0:
        raise InvalidArgumentError(f"{name} is {plan_or_num_bytes!r}; expected a BufferAllocator, or 0 or more bytes")
    return StorageRequest(Plan(), plan_or_num_bytes)

"""Places for tensors in a storage that ranks share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from expertway._native import InvalidArgumentError

ALIGNMENT = 128
Shape = int | Sequence[int]


def describe(shape: Shape, dtype: torch.dtype) -> Tensor:
    """A meta tensor."""
    return torch.empty(shape, dtype=dtype, device="meta")


def end_of(like: Tensor, offset: int, alignment: int) -> int:
    """Where the tensor after it can begin."""
    return offset + -(-like.nbytes // alignment) * alignment


def view_of(storage: Tensor, offset: int, like: Tensor) -> Tensor:
    # Not a view for autograd, or a write to one tensor would count as a write to all.
    whole, offset = storage.untyped_storage(), offset + int(storage.storage_offset())
    if offset % like.itemsize:
        raise InvalidArgumentError(f"a tensor of {like.dtype} cannot begin at byte {offset} of a storage")
    return torch.empty(0, dtype=like.dtype, device=storage.device).set_(
        whole, offset // like.itemsize, like.shape, like.stride()
    )


class Plan:
    """Hands out tensors before their memory exists. Every rank must allocate the same ones in the same order.

    They are meta tensors until the plan is given to `Collectives` or `Replicas`. Then the same objects lie in its
    storage, and are zero.
    """

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        if alignment < 1 or alignment % 16:
            raise InvalidArgumentError(f"alignment is {alignment}; expected a positive multiple of 16")
        self.nbytes = 0
        self.placed = False
        self._alignment = alignment
        self._tensors: list[tuple[int, Tensor]] = []

    def allocate(self, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        self.require_unplaced()
        with torch.inference_mode(False):
            tensor = describe(shape, dtype)
        self._tensors.append((self.nbytes, tensor))
        self.nbytes = end_of(tensor, self.nbytes, self._alignment)
        return tensor

    def require_unplaced(self) -> None:
        if self.placed:
            raise InvalidArgumentError("the plan has been given its storage already; make a new one")

    def require_placeable(self) -> None:
        self.require_unplaced()
        for index, (_, tensor) in enumerate(self._tensors):
            if tensor._use_count() > 1:
                raise InvalidArgumentError(f"tensor {index} of the plan has a view; make views once it has its storage")

    def place(self, storage: Tensor) -> None:
        self.require_placeable()
        with torch.inference_mode(False):
            for offset, tensor in self._tensors:
                placed = view_of(storage, offset, tensor).requires_grad_(tensor.requires_grad)
                torch.utils.swap_tensors(tensor, placed)  # type: ignore[no-untyped-call]
        self.placed, self._tensors = True, []

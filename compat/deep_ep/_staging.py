"""Collectives for tensors that lie in another group's storage, copied piece by piece through this group's own."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from deep_ep._arguments import round_up
from expertway import Collectives, InvalidArgumentError

_MOST_BYTES = 32 << 20
_UNIT = 16  # Pieces are whole multiples of this many elements, which keeps their slices aligned.
_SUMMED = (torch.float32, torch.bfloat16, torch.float16)


class Staged:
    """Has the calls of `Collectives`, for flat tensors.

    Each ends with a barrier, so that a rank with more pieces than another fails instead of pairing with its next call.
    """

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._rank, self._size = collectives.rank, collectives.size

    def all_gather(self, tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        slices = [tensor.view(torch.uint8).view(self._size, tensor.nbytes // self._size) for tensor in tensors]
        own = [each[self._rank] for each in slices]
        moved = [source for source, each in zip(sources, own, strict=True) if source.data_ptr() != each.data_ptr()]
        _require_apart(tensors, moved)
        for each, source in zip(slices, sources, strict=True):
            for columns, stage in self._pieces(each):
                self._collectives.all_gather(stage, source.view(torch.uint8)[columns])
                each[:, columns].copy_(stage)
        self._collectives.barrier()

    def reduce_scatter(self, tensors: Sequence[Tensor], scale: float) -> None:
        _require_summable(tensors)
        for tensor in tensors:
            slices = tensor.view(self._size, len(tensor) // self._size)
            for columns, stage in self._pieces(slices):
                self._collectives.reduce_scatter(stage.copy_(slices[:, columns]), scale)
                slices[self._rank, columns].copy_(stage[self._rank])
        self._collectives.barrier()

    def all_reduce(self, tensors: Sequence[Tensor], scale: float) -> None:
        _require_summable(tensors)
        for tensor in tensors:
            for columns, stage in self._pieces(tensor[None]):
                self._collectives.all_reduce(stage[0].copy_(tensor[columns]), scale)
                tensor[columns].copy_(stage[0])
        self._collectives.barrier()

    def _pieces(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Runs of its columns, and room for each in the storage."""
        rows, columns = matrix.shape
        room = self._collectives.storage.view(matrix.dtype)
        step = len(room) // rows // _UNIT * _UNIT
        for first in range(0, columns, step):
            width = min(step, columns - first)
            yield slice(first, first + width), room[: rows * width].view(rows, width)


def stage_bytes(storage_bytes: int, ranks: int) -> int:
    """Room for the storage, within the limit, and at least for a unit of float32 from each rank."""
    return round_up(max(min(storage_bytes, _MOST_BYTES), 1), 4 * _UNIT * ranks)


def _require_summable(tensors: Sequence[Tensor]) -> None:
    """A native call sees one piece, and would refuse a batch only when some of it has been summed."""
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(dtypes) > 1 or (dtypes and dtypes[0] not in _SUMMED):
        raise InvalidArgumentError(f"the tensors have dtypes {dtypes}; expected one of {list(_SUMMED)} for all")
    _require_apart(tensors)


def _require_apart(written: Sequence[Tensor], read: Sequence[Tensor] = ()) -> None:
    for index, tensor in enumerate(written):
        for other in (*written[:index], *read):
            ends = min(tensor.data_ptr() + tensor.nbytes, other.data_ptr() + other.nbytes)
            if max(tensor.data_ptr(), other.data_ptr()) < ends:
                raise InvalidArgumentError(f"the tensor at position {index} and another of the batch share memory")

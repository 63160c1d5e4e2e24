from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from expertway import _native
from expertway._native import InvalidArgumentError
from expertway.transfers.peers import PeerOptions, Tensors, as_batch
from expertway.transfers.plan import ALIGNMENT, Plan, Shape, describe, end_of, view_of
from expertway.transfers.stored import Stored


class Session:
    """Hands out a part of a storage in order. Every rank must ask for the same tensors."""

    def __init__(self, storage: Tensor, offset: int = 0, alignment: int = ALIGNMENT) -> None:
        self.offset = offset
        self._storage: Tensor | None = storage
        self._alignment = alignment

    def allocate(self, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        """Its contents are whatever was there before."""
        if self._storage is None:
            raise InvalidArgumentError("the session has ended")
        like = describe(shape, dtype)
        if self.offset + like.nbytes > len(self._storage):
            left = max(len(self._storage) - self.offset, 0)
            raise InvalidArgumentError(f"the tensor needs {like.nbytes} bytes, but the session has {left} left")
        tensor = view_of(self._storage, self.offset, like)
        self.offset = end_of(like, self.offset, self._alignment)
        return tensor

    def stage(self, tensor: Tensor) -> Tensor:
        """A copy in the storage."""
        return self.allocate(tensor.shape, tensor.dtype).copy_(tensor.detach())

    def end(self) -> None:
        self._storage = None


class Collectives(Stored[_native.Collectives]):
    """Collectives, in place, over one contiguous tensor or a sequence of them.

    The tensors lie at the same places in every rank's `storage`: they come from `plan`, or from a `session`, which
    has `spare_bytes` to give. Slice r of a tensor is the r-th of as many equal runs as there are ranks.
    """

    def __init__(
        self, group: Any = None, plan: Plan | None = None, *, spare_bytes: int = 0, **options: Unpack[PeerOptions]
    ) -> None:
        super().__init__(_native.Collectives, (), group, plan, spare_bytes, **options)
        self._in_session = False

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Its tensors keep their values until the next session's are written."""
        if self._in_session:
            raise InvalidArgumentError("a session is open already, and they do not nest")
        session = Session(self.storage, self.planned_bytes)
        self._in_session = True
        try:
            yield session
        finally:
            session.end()
            self._in_session = False

    def all_gather(self, tensors: Tensors, sources: Tensors = ()) -> None:
        """Slice r of each tensor becomes rank r's. This rank's come from `sources`, if given, which may be anywhere."""
        self._native.all_gather(as_batch(tensors), as_batch(sources))

    def reduce_scatter(self, tensors: Tensors, scale: float = 1.0) -> None:
        """This rank's slice of each tensor becomes the sum over the ranks, each term times `scale`."""
        self._native.reduce_scatter(as_batch(tensors), scale)

    def all_reduce(self, tensors: Tensors, scale: float = 1.0) -> None:
        """The same for the whole of each tensor, of any length. All ranks get the same bits."""
        self._native.all_reduce(as_batch(tensors), scale)

    def barrier(self) -> None:
        """Later work on the current stream starts once every rank has reached its barrier."""
        self._native.barrier()

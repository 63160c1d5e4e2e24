"""The all-gather sessions of `ElasticBuffer`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from deep_ep._arguments import Shapes, listed_shapes, listed_tensors, round_up
from deep_ep._sizes import whole_allocation
from deep_ep.buffers.ranked import RankedBuffer
from expertway import Collectives, InvalidArgumentError
from expertway.group import as_group
from expertway.transfers import Session
from expertway.transfers.peers import Tensors

_ALIGNMENT = 32


class AllGatherMethods(RankedBuffer):
    _gathers: Collectives | None = None
    # The bytes that the open session has used. None outside a session.
    _session_bytes: int | None = None

    @staticmethod
    def get_agrs_num_max_session_bytes(group: Any, shapes: Shapes, dtype: torch.dtype) -> int:
        """What a session needs to gather a tensor of each shape."""
        each = as_group(group).size * dtype.itemsize
        return sum(round_up(math.prod(shape) * each, _ALIGNMENT) for shape in listed_shapes(shapes)[0])

    @staticmethod
    def get_agrs_buffer_size_hint(group: Any, num_max_session_bytes: int) -> int:
        return whole_allocation(num_max_session_bytes)

    def agrs_set_config(self, num_max_session_bytes: int, num_max_all_gathers_per_session: int) -> None:
        """Collective. Only the bytes limit a session."""
        if self._session_bytes is not None:
            raise InvalidArgumentError("a session is open; end it before agrs_set_config")
        if num_max_session_bytes < 1:
            raise InvalidArgumentError(f"num_max_session_bytes is {num_max_session_bytes}; expected at least 1")
        size = round_up(num_max_session_bytes, _ALIGNMENT)
        self._gathers = self._replace_part(
            "all-gather",
            lambda: Collectives(self.group, spare_bytes=size, **self._peer_options),
            f"all-gather storage of {size} bytes",
        )

    def create_agrs_session(self) -> None:
        if self._gathers is None:
            raise InvalidArgumentError("the buffer has no all-gather storage; call agrs_set_config first")
        if self._session_bytes is not None:
            raise InvalidArgumentError("a session is open already, and they do not nest")
        self._session_bytes = 0

    def destroy_agrs_session(self) -> None:
        self._open_session()
        self._session_bytes = None
        # The next session reuses the space, so it must follow this one's readers, and its gathers that nobody awaited.
        # Peers need no signal: they read this rank's space only while its own gather runs.
        with self._streams.joined():
            pass

    @contextmanager
    def agrs_new_session(self, enabled: bool = True) -> Iterator[None]:
        if enabled:
            self.create_agrs_session()
        try:
            yield
        finally:
            if enabled:
                self.destroy_agrs_session()

    def agrs_get_inplace_tensor(self, shapes: Shapes, dtype: torch.dtype) -> Tensor | tuple[Tensor, ...]:
        """This rank's slots in the next gathers. Nothing is reserved, so gather them next, in this order."""
        listed, batched = listed_shapes(shapes)
        space = self._open_session()[1]
        slots = tuple(space.allocate((self.num_ranks, *shape), dtype)[self.rank_idx] for shape in listed)
        return slots if batched else slots[0]

    def all_gather(self, t: Tensors) -> tuple[Tensor | Callable[[], None], ...]:
        """Returns [ranks, *shape] for each tensor, and last a function that makes the current stream wait for them."""
        gathers, space = self._open_session()
        sources = [each.contiguous() for each in listed_tensors("t", t)]
        gathered = [space.allocate((self.num_ranks, *each.shape), each.dtype) for each in sources]
        event = self._streams.start(lambda given: gathers.all_gather(gathered, given), (sources,))
        self._session_bytes = space.offset
        return (*gathered, event.wait)

    def _open_session(self) -> tuple[Collectives, Session]:
        """The session hands out what is still free, and reserves nothing."""
        if self._gathers is None or self._session_bytes is None:
            raise InvalidArgumentError("no session is open; use agrs_new_session or create_agrs_session")
        return self._gathers, Session(self._gathers.storage, self._session_bytes, _ALIGNMENT)

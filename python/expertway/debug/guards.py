"""Guard patterns around the outputs that the library allocates."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from expertway.debug.findings import Call, CorruptionError, first_of

_PATTERN = 0xFB  # A large negative number in every signed type, so that reading it shows too.
_PAGE_BYTES = 4096
_MOST_WATCHED = 256  # Every call reads them all.


class _Allocation(NamedTuple):
    output: "weakref.ref[Tensor]"
    before: Tensor
    after: Tensor
    rows: int
    row_bytes: int
    """Zero if the rows do not lie one after the other."""


class GuardedAllocations(TorchFunctionMode):
    """While active, puts guards around what the extension allocates, which it does with `torch.empty_strided`."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[_Allocation] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A vector of int32 is a routing, whose parts the extension finds from the start of their storage.
        if func is not torch.empty_strided or (kwargs["dtype"] == torch.int32 and len(args[0]) == 1):
            return func(*args, **kwargs)
        return self._allocate(*args, **kwargs)

    def _allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        layout = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        size = layout.untyped_storage().nbytes()
        row_bytes = dtype.itemsize * (shape[-1] if len(shape) > 1 else 1)
        # At least a row, so that the commonest overrun harms nothing else. Whole pages keep the output aligned.
        guard = (row_bytes // _PAGE_BYTES + 1) * _PAGE_BYTES
        memory = torch.full((size + 2 * guard,), _PATTERN, dtype=torch.uint8, device=device)
        # Not a view, which autograd would treat differently from the usual output.
        output = memory.new_empty(0, dtype=dtype).set_(
            memory.untyped_storage(), guard // dtype.itemsize, shape, strides
        )
        row_bytes *= layout.is_contiguous()
        rows = size // row_bytes if row_bytes else 0
        self.made.append(_Allocation(weakref.ref(output), memory[:guard], memory[guard + size :], rows, row_bytes))
        return output


class _Watched(NamedTuple):
    call: Call
    name: str
    allocation: _Allocation

    def damage(self) -> CorruptionError | None:
        _, before, after, rows, row_bytes = self.allocation
        for side, guard, start in (("before", before, -len(before)), ("after", after, rows * row_bytes)):
            damaged = guard != _PATTERN
            if (byte := first_of(damaged)) is not None:
                row = (start + byte) // row_bytes if row_bytes else None
                where = f"its byte {byte}" if row is None else f"what would be row {row}"
                count = int(damaged.sum())
                return self.call.error(f"{count} bytes of the guard {side} {self.name} changed, from {where}", row)
        return None


class Guards:
    """Watches the latest outputs, each until the first check after the caller has dropped it."""

    def __init__(self) -> None:
        self._watched: deque[_Watched] = deque(maxlen=_MOST_WATCHED)

    def watch(self, call: Call, allocations: GuardedAllocations, outputs: Mapping[str, Tensor | None]) -> None:
        for allocation in allocations.made:
            names = [name for name, output in outputs.items() if output is not None and output is allocation.output()]
            self._watched.append(_Watched(call, names[0] if names else "the routing", allocation))

    def check(self, call: Call | None = None) -> None:
        """Raises for the oldest damaged guard, once. Given a call, reads only the guards of its outputs."""
        chosen = {index: each for index, each in enumerate(self._watched) if call in (None, each.call)}
        guards = [guard for each in chosen.values() for guard in (each.allocation.before, each.allocation.after)]
        if guards and (torch.cat(guards) != _PATTERN).any():
            for index, each in chosen.items():
                if error := each.damage():
                    del self._watched[index]
                    raise error
        if call is None:
            self._watched = deque(
                (each for each in self._watched if each.allocation.output() is not None), _MOST_WATCHED
            )

    def clear(self) -> None:
        self._watched = deque(maxlen=_MOST_WATCHED)  # A new one, since another thread may be reading the old.

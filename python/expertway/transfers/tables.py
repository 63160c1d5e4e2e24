from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from expertway import _native
from expertway._native import InvalidArgumentError
from expertway.transfers.peers import PeerOptions, Peers, Tensors, as_batch


class Rows(NamedTuple):
    x: Tensor
    """[tokens, columns * hidden]"""
    scales: Tensor | None
    """[tokens, columns * scales]"""


def require_dimensions(name: str, tensor: Tensor, *dimensions: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != len(dimensions):
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise InvalidArgumentError(f"{name} {found}; expected a tensor of [{', '.join(dimensions)}]")


class Tables(Peers[_native.Tables]):
    """Tables whose rows are sharded over the ranks: index i names entry `i % entries` of rank `i // entries`.

    Args:
        entries: Per rank. A sequence gives a table for each number, such as one per layer.
        hidden: The elements of a row.
        scales: The 4-byte elements that go with each row, as those of FP8 do.
        on_host: A GPU's shards are in pinned host memory.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        entries: int | Sequence[int],
        hidden: int,
        dtype: torch.dtype = torch.bfloat16,
        scales: int = 0,
        scale_dtype: torch.dtype = torch.float32,
        on_host: bool = False,
        **options: Unpack[PeerOptions],
    ) -> None:
        self.entries = [entries] if isinstance(entries, int) else list(entries)
        self.hidden, self.dtype, self.scales, self.scale_dtype = hidden, dtype, scales, scale_dtype
        super().__init__(
            _native.Tables, lambda: (self.entries, hidden * dtype.itemsize, scales, on_host), group, **options
        )
        on_gpu = self.device.type == "cuda"
        self._stream = torch.cuda.Stream(self.device) if on_gpu else None  # type: ignore[no-untyped-call]

    def _describe(self) -> str:
        if not isinstance(self.dtype, torch.dtype):
            raise InvalidArgumentError(f"dtype is {self.dtype!r}; expected a torch dtype")
        if self.scale_dtype not in (torch.float32, torch.int32):
            raise InvalidArgumentError(f"scale_dtype is {self.scale_dtype}; expected float32 or int32")
        return f"Tables of {self.dtype}" + (f" with scales of {self.scale_dtype}" if self.scales else "")

    def shard(self, table: int = 0) -> Rows:
        """This rank's [entries, hidden] and [entries, scales], at first zeros. Change them only between barriers."""
        with torch.inference_mode(False):
            scales = self._native.scales(table).view(self.scale_dtype) if self.scales else None
            return Rows(self._native.rows(table).view(self.dtype), scales)

    def barrier(self) -> None:
        """Returns once every rank's earlier work, on the current stream and in `fetch`, has run."""
        self.synchronize()  # Until then a peer must not be told that host memory is ready.
        self._native.barrier()
        self.synchronize()

    def write(self, rows: Tensors, scales: Tensors = ()) -> None:
        """Collective. Copies this rank's shard of each table, from any device."""
        copies = []
        for name, given, part in (("rows", as_batch(rows), 0), ("scales", as_batch(scales), 1)):
            targets = [shard for table in range(len(self.entries)) if (shard := self.shard(table)[part]) is not None]
            if len(given) != len(targets):
                raise InvalidArgumentError(f"{name} has {len(given)} tensors; expected {len(targets)}")
            for table, (target, source) in enumerate(zip(targets, given, strict=True)):
                if (source.dtype, source.shape) != (target.dtype, target.shape):
                    raise InvalidArgumentError(
                        f"{name}[{table}] is {source.dtype} {list(source.shape)}; "
                        f"expected {target.dtype} {list(target.shape)}"
                    )
                copies.append((target, source.detach()))
        self.barrier()
        for target, source in copies:
            target.copy_(source)
        self.barrier()

    def look_up(
        self, indices: Tensor, table: int = 0, *, out: Tensor | None = None, column_major_scales: bool = False
    ) -> Rows:
        """The rows of `indices`, int32 or int64 [tokens, columns], each token's side by side, in `out` if given.

        Within one node no other rank takes part. Across nodes all must call, each with any number of tokens.
        """
        rows = self._allocate(indices, column_major_scales, out)
        self._native.look_up(table, indices, *rows)
        return rows

    def fetch(self, indices: Tensors, *, column_major_scales: bool = False) -> list[Callable[[], Rows]]:
        """Starts a look-up in each table, beside the current stream. `indices` has an item for each.

        Returns a function per table, which makes the current stream wait for that one and gives its rows.
        """
        if len(indices) != len(self.entries):
            raise InvalidArgumentError(
                f"indices has {len(indices)} items; expected one for each of {len(self.entries)} tables"
            )
        results = [self._allocate(each, column_major_scales) for each in indices]
        if self._stream is not None:
            indices = [each.clone() for each in indices]  # The caller may overwrite them before the wait.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        waits: list[Callable[[], Rows]] = []
        for table, (each, rows) in enumerate(zip(indices, results, strict=True)):
            done = None
            if self._stream is None:
                self._native.look_up(table, each, *rows)
            else:
                with torch.cuda.stream(self._stream):
                    self._native.look_up(table, each, *rows)
                    done = self._stream.record_event()
                for tensor in (each, *rows):
                    if tensor is not None:
                        tensor.record_stream(self._stream)
            waits.append(partial(self._wait, done, rows))
        return waits

    def _wait(self, done: torch.cuda.Event | None, rows: Rows) -> Rows:
        if done is not None:
            torch.cuda.current_stream(self.device).wait_event(done)
        return rows

    def _allocate(self, indices: Tensor, column_major_scales: bool, out: Tensor | None = None) -> Rows:
        require_dimensions("indices", indices, "tokens", "columns")
        tokens, columns = indices.shape
        x = torch.empty((tokens, columns * self.hidden), dtype=self.dtype, device=self.device) if out is None else out
        if isinstance(x, Tensor) and x.dtype != self.dtype:
            raise InvalidArgumentError(f"out has dtype {x.dtype}; expected {self.dtype}")
        if not self.scales:
            return Rows(x, None)
        shape = (tokens, columns * self.scales)
        strides = (1, -(-tokens // 4) * 4) if column_major_scales else (shape[1], 1)
        return Rows(x, torch.empty_strided(shape, strides, dtype=self.scale_dtype, device=self.device))

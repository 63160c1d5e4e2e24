"""Look-ups in sharded tables: 2.5's `EngramBuffer`, and the `engram_` methods of `ElasticBuffer`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep import comm
from deep_ep._arguments import Rows, join_rows, listed_tensors, round_up
from deep_ep._domains import on_any_rank
from deep_ep._sizes import whole_allocation
from deep_ep.buffers.base import Device
from deep_ep.buffers.exchanging import BARRIER_WINDOW_BYTES
from deep_ep.buffers.ranked import RankedBuffer
from expertway import InvalidArgumentError, Tables
from expertway.transfers.tables import require_dimensions

__all__ = ["EngramBuffer"]

Fetched = tuple[Tensor, Tensor | None]
"""Each token's rows side by side, and likewise their scales."""


class _Form(NamedTuple):
    entries: list[int]
    hidden: int
    dtype: torch.dtype
    scales: int


class _Shards(RankedBuffer):
    """Across nodes a fetch is collective: every rank must make it, each with any number of tokens."""

    _tables: Tables | None = None
    _form: _Form | None = None
    # Of each table's scales, which travel as int32. None until the tables are written.
    _scale_dtypes: list[torch.dtype] | None = None

    def _create(self, form: _Form, on_host: bool) -> None:
        entries, hidden, dtype, scales = form
        create = partial(Tables, self.group, entries=entries, hidden=hidden, dtype=dtype, scales=scales)
        self._tables = self._form = self._scale_dtypes = None
        self._tables = self._replace_part(
            "tables",
            lambda: create(scale_dtype=torch.int32, on_host=on_host, **self._peer_options),
            f"{'host ' * on_host}tables of {sum(entries) * (hidden * dtype.itemsize + 4 * scales)} bytes",
        )
        self._form = form

    def _require_global(self, name: str, scales: Tensor, entries: int, columns: int) -> None:
        expected = [self.num_ranks * entries, columns]
        if list(scales.shape) != expected or scales.itemsize != 4:
            raise InvalidArgumentError(
                f"{name} is {scales.dtype} {list(scales.shape)}; expected the scales of all ranks: {expected} of "
                "4-byte elements"
            )

    def _write(self, tables: Tables, rows: list[Tensor], scales: list[Tensor]) -> None:
        """Scales are sharded with their rows, so only this rank's are kept."""
        tables.write(rows, [each.detach().chunk(self.num_ranks)[self.rank_idx].view(torch.int32) for each in scales])
        self._scale_dtypes = [each.dtype for each in scales]

    def _fetch(self, indices: Tensor, column_major_scales: bool) -> list[Callable[[], Fetched]]:
        """`indices` is [tables, tokens, columns]."""
        dtypes = self._scale_dtypes
        if self._tables is None or dtypes is None:
            raise InvalidArgumentError("there is nothing to fetch, since no table has been written")
        waits = self._tables.fetch(indices.contiguous(), column_major_scales=column_major_scales)

        def wait(table: int) -> Fetched:
            rows, scales = waits[table]()
            return rows, None if scales is None else scales.view(dtypes[table])

        return [partial(wait, table) for table in range(len(waits))]


class EngramMethods(_Shards):
    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int, hidden: int, num_max_tokens_per_rank: int, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[int, int]:
        """DeepEP's figures: the bytes of the fetched rows, and of the shard."""
        row_bytes = round_up(hidden * dtype.itemsize, 32)
        return whole_allocation(row_bytes * num_max_tokens_per_rank), whole_allocation(row_bytes * num_entries)

    def engram_write(self, storage: Tensor, sf: Tensor | None = None) -> None:
        """Collective. Copies this rank's shard to host memory, with its part of `sf`, which has all ranks' scales."""
        require_dimensions("storage", storage, "entries", "hidden")
        entries, hidden = storage.shape
        if sf is not None:
            require_dimensions("sf", sf, "ranks * entries", "scales")
            self._require_global("sf", sf, entries, max(sf.shape[1], 1))
        form = _Form([entries], hidden, storage.dtype, 0 if sf is None else sf.shape[1])
        # It has a deadline, which the group's all-gather may lack.
        self._barrier(wait_comm_stream=False, with_cpu_sync=True)
        if on_any_rank(self.group, self._device, form != self._form):
            self._create(form, on_host=True)
        assert self._tables is not None
        self._write(self._tables, [storage], [] if sf is None else [sf])

    def engram_fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], Fetched]:
        """Returns a function that makes the current stream wait, and gives the rows and their scales."""
        require_dimensions("indices", indices, "tokens", "entries per token")
        return self._fetch(indices[None], use_tma_aligned_col_major_sf)[0]


class EngramBuffer(_Shards):
    """`set_config` allocates the tables. The constructor's sizes, and the settings of queue pairs, have no effect."""

    def __init__(
        self,
        group: Any,
        num_gpu_bytes: int,
        num_rdma_storage_bytes: int | None = None,
        use_cpu_rdma_storage: bool = False,
        num_allocated_qps: int = 1,
        qp_depth: int = 1,
        restrict_rd_atomic: bool = False,
        allow_hybrid_mode: bool = True,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        num_rdma_storage_size: int | None = None,
        device: Device = None,
    ) -> None:
        sizes = [size for size in (num_rdma_storage_bytes, num_rdma_storage_size) if size is not None]
        if len(sizes) != 1:
            raise TypeError(f"expected one of num_rdma_storage_bytes and num_rdma_storage_size, but got {len(sizes)}")
        super().__init__(
            group,
            explicitly_destroy,
            device,
            num_gpu_timeout_secs,
            BARRIER_WINDOW_BYTES,
            allow_hybrid_mode=allow_hybrid_mode,
        )
        self.num_gpu_bytes, self.num_rdma_storage_bytes = num_gpu_bytes, sizes[0]
        self.use_cpu_rdma_storage = use_cpu_rdma_storage
        self.num_allocated_qps = num_allocated_qps

    barrier = comm.barrier

    @staticmethod
    def get_storage_size_hint(
        group: Any,
        num_entries_per_layer: Sequence[int],
        hidden: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        dtype: torch.dtype = torch.bfloat16,
        num_sf_packs: int = 0,
    ) -> tuple[int, int]:
        """The bytes of one fetch's results, and of this rank's shards."""
        entry_bytes = round_up(hidden * dtype.itemsize + 4 * num_sf_packs, 16)
        fetched = len(num_entries_per_layer) * num_max_tokens * num_entries_per_token
        return whole_allocation(fetched * entry_bytes), whole_allocation(sum(num_entries_per_layer) * entry_bytes)

    @staticmethod
    def get_theoretical_config(
        group: Any,
        num_layers: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        num_max_read_requests_per_qp: int = 16,
    ) -> tuple[int, int, bool]:
        """Values for `num_allocated_qps`, `qp_depth` and `restrict_rd_atomic`, none of which has an effect here."""
        return 1, num_max_read_requests_per_qp, False

    def set_config(
        self,
        num_entries_per_layer: Sequence[int],
        hidden: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        dtype: torch.dtype = torch.bfloat16,
        num_sf_packs: int = 0,
    ) -> None:
        """Collective. Replaces the tables. A fetch may have any number of tokens, and of entries for each."""
        self._create(_Form(list(num_entries_per_layer), hidden, dtype, num_sf_packs), bool(self.use_cpu_rdma_storage))

    def write(self, storages: Sequence[Tensor], sfs: Sequence[Tensor] | None = None) -> None:
        """Collective. Copies this rank's shard of each layer, with its part of `sfs`, which have all ranks' scales."""
        tables = self._tables
        if tables is None:
            raise InvalidArgumentError("the buffer has no tables; call set_config first")
        scales = listed_tensors("sfs", () if sfs is None else sfs)
        expected = len(tables.entries) if tables.scales else 0
        if len(scales) != expected:
            raise InvalidArgumentError(
                f"sfs has {len(scales)} tensors; expected {expected}, since num_sf_packs is {tables.scales}"
            )
        for layer, each in enumerate(scales):
            self._require_global(f"sfs[{layer}]", each, tables.entries[layer], tables.scales)
        self._write(tables, listed_tensors("storages", storages), scales)

    def fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = True
    ) -> list[Callable[[], Rows]]:
        """Returns a function per layer, which makes the current stream wait, and gives the rows with any scales."""
        require_dimensions("indices", indices, "layers", "tokens", "entries per token")
        return [partial(_joined, wait) for wait in self._fetch(indices, use_tma_aligned_col_major_sf)]


def _joined(wait: Callable[[], Fetched]) -> Rows:
    return join_rows(*wait())

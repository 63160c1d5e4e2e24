"""`EngramBuffer`, and the Engram methods of `ElasticBuffer`."""

import pytest
import torch
import torch.distributed as dist
from trips import assert_refused, timed, v2_buffer

import deep_ep
import expertway
from support.peers import assert_same_bits, noise, numbers, seeded

HIDDEN, COLUMNS, PACKS = 64, 3, 2
FP8 = torch.float8_e4m3fn


class Table:
    """The rows and scales of all ranks, and some indices of this rank's own."""

    def __init__(self, rank, entries, dtype, scale_dtype, *seed):
        total, tokens = rank.size * entries, (5 * rank.rank + seed[0]) % 7
        self.rows = noise(total * HIDDEN * dtype.itemsize, *seed).view(total, -1)
        self.shard = self.rows[rank.rank * entries :][:entries].view(dtype).to(rank.device)
        self.scales = numbers((total, PACKS), torch.float32, *seed).view(scale_dtype) if scale_dtype else None
        self.sf = self.scales.to(rank.device) if scale_dtype else None
        self.indices = torch.randint(total, (tokens, COLUMNS), generator=seeded(rank.rank, *seed), dtype=torch.int32)

    def check(self, data, sf, column_major):
        tokens = len(self.indices)
        assert_same_bits(data, self.rows[self.indices].view(self.shard.dtype).flatten(1))
        assert (sf is None) == (self.scales is None)
        if sf is not None:
            assert_same_bits(sf, self.scales[self.indices].flatten(1))
            assert sf.stride() == ((1, -(-tokens // 4) * 4) if column_major else (COLUMNS * PACKS, 1))


def write_and_fetch(rank):
    gpu_bytes, cpu_bytes = deep_ep.ElasticBuffer.get_engram_storage_size_hint(50, HIDDEN, 7 * COLUMNS)
    buffer = v2_buffer(rank, num_bytes=gpu_bytes + cpu_bytes, num_cpu_bytes=cpu_bytes)
    forms = [(50, torch.bfloat16, None), (50, torch.bfloat16, None), (9, FP8, torch.float32), (9, FP8, torch.int32)]
    for trip, form in enumerate(forms):
        table = Table(rank, *form, trip)
        with torch.inference_mode(trip % 2 == 0):
            buffer.engram_write(table.shard, sf=table.sf)
        indices = table.indices.to(rank.device)
        hooks = [buffer.engram_fetch(indices), buffer.engram_fetch(indices, use_tma_aligned_col_major_sf=True)]
        for column_major, hook in enumerate(hooks):
            table.check(*hook(), column_major)
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def test_each_write_replaces_the_table(brief_pool):
    brief_pool.run(3, write_and_fetch)


def fetch_layers(rank):
    layers = [20, 33]
    for dtype, scale_dtype, on_host in [(torch.bfloat16, None, True), (FP8, torch.float32, False)]:
        config = (layers, HIDDEN, 7, COLUMNS, dtype, PACKS if scale_dtype else 0)
        sizes = deep_ep.EngramBuffer.get_storage_size_hint(rank.group, *config)
        queues = deep_ep.EngramBuffer.get_theoretical_config(rank.group, len(layers), 7, COLUMNS)
        buffer = deep_ep.EngramBuffer(rank.group, *sizes, on_host, *queues, **timed(rank))
        buffer.set_config(*config)
        for trip in range(2):
            tables = [Table(rank, entries, dtype, scale_dtype, trip, entries) for entries in layers]
            buffer.write([table.shard for table in tables], [table.sf for table in tables] if scale_dtype else None)
            hooks = buffer.fetch(torch.stack([table.indices for table in tables]).to(rank.device))
            for table, hook in reversed(list(zip(tables, hooks, strict=True))):
                table.check(*(hook() if scale_dtype else (hook(), None)), column_major=True)
        buffer.barrier(with_cpu_sync=True)
        buffer.destroy()


def test_each_layer_has_a_table_and_a_hook(brief_pool):
    brief_pool.run(4, fetch_layers)


def test_the_size_hints():
    assert deep_ep.ElasticBuffer.get_engram_storage_size_hint(1 << 20, 17, 5) == (2 << 20, 64 << 20)
    assert deep_ep.EngramBuffer.get_storage_size_hint(None, [1 << 20] * 2, 60, 1 << 14, 4, FP8, 1) == (8 << 20, 1 << 27)


def disagree(rank):
    buffer, rows = v2_buffer(rank), torch.zeros((4, HIDDEN), dtype=torch.bfloat16, device=rank.device)
    buffer.engram_write(rows)
    with pytest.raises(expertway.MismatchError, match="rank 0 has 4, and rank 1 has 3"):
        buffer.engram_write(rows[rank.rank :])
    assert_refused({"no table has been written": lambda: buffer.engram_fetch(rows.int())})


def test_a_shard_of_another_size_fails_every_rank(node_pool):
    node_pool.run(2, disagree)


def write_alone(rank):
    buffer = deep_ep.ElasticBuffer(rank.group, **timed(rank, 2))
    if rank.rank == 0:
        with pytest.raises(expertway.PeerTimeoutError, match="rank 1"):
            buffer.engram_write(torch.zeros((4, HIDDEN), dtype=torch.bfloat16, device=rank.device))
    dist.barrier(rank.group)


def test_a_rank_that_does_not_write_is_named(node_pool):
    node_pool.run(2, write_alone)


def refuse(rank):
    table, old = Table(rank, 4, FP8, torch.float32, 1), v2_buffer(rank)
    rows, sf, indices = table.shard, table.sf, table.indices.to(rank.device)
    new = deep_ep.EngramBuffer(rank.group, 0, num_rdma_storage_size=1 << 21, **timed(rank))
    assert new.num_rdma_storage_bytes == 1 << 21
    with pytest.raises(TypeError, match="one of num_rdma_storage_bytes and num_rdma_storage_size"):
        deep_ep.EngramBuffer(rank.group, 0, 0, num_rdma_storage_size=0)
    assert_refused({"call set_config first": lambda: new.write([rows], [sf])})
    new.set_config([4], HIDDEN, 7, COLUMNS, FP8, PACKS)
    assert_refused(
        {
            r"storage has shape \[64\]": lambda: old.engram_write(rows[0]),
            r"sf is torch.float32 \[4, 2\]; expected the scales of all ranks": lambda: old.engram_write(rows, sf[:4]),
            r"sfs\[0\] is torch.float16": lambda: new.write([rows], [sf.half()]),
            "sfs has 0 tensors; expected 1": lambda: new.write([rows]),
            r"rows\[0\] is torch.float8_e4m3fn \[3, 64\]": lambda: new.write([rows[:3]], [sf]),
            "no table has been written": lambda: new.fetch(indices[None]),
        }
    )
    new.write([rows], [sf])
    assert_refused(
        {
            r"expected a tensor of \[layers,": lambda: new.fetch(indices),
            "indices has 2 items": lambda: new.fetch(torch.stack([indices] * 2)),
        }
    )
    table.check(*new.fetch(indices[None])[0](), column_major=True)
    new.barrier(with_cpu_sync=True)
    if rank.rank == 0:
        with pytest.raises(expertway.BadIdError, match="is 8; with 8 rows"):  # noqa: PT012
            new.fetch(torch.full_like(indices, 8)[None])[0]()[0].cpu()
            new.fetch(indices[None])
    dist.barrier(rank.group)


def test_bad_arguments_are_refused(node_pool):
    node_pool.run(2, refuse)

"""Look-ups in sharded tables."""

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway import InvalidArgumentError, Tables
from support.peers import assert_same_bits, noise, numbers, options_of, seeded

ENTRIES = [300, 1]


def look_up(rank, hidden, dtype, scales, on_host):
    config = {"entries": ENTRIES, "hidden": hidden, "dtype": dtype, "scales": scales, "on_host": on_host}
    with Tables(rank.group, **config, **options_of(rank)) as tables:
        # Ranks have different numbers, and one has enough for several rounds.
        for trial, most in enumerate([1, 40, 4000 if hidden < 1000 else 60]):
            sizes = [rank.size * count for count in ENTRIES]
            rows = [noise(n * hidden * dtype.itemsize, trial, n).view(dtype).view(n, hidden) for n in sizes]
            factors = [numbers((n, scales), torch.float32, trial, n) for n in sizes]
            tables.write(
                *([each.chunk(rank.size)[rank.rank] for each in part] for part in (rows, factors[: 2 * scales]))
            )
            tokens = most if rank.rank == trial % rank.size else rank.rank % 2 * 7
            index_type = torch.int32 if trial % 2 else torch.int64
            indices = [
                torch.randint(n, (tokens, 3), generator=seeded(rank.rank, trial), dtype=index_type) for n in sizes
            ]
            given = torch.stack(indices).to(rank.device)
            waits = tables.fetch(given, column_major_scales=trial == 1)
            given.zero_()
            results = [(1, waits[1]()), (0, waits[0]()), (0, tables.look_up(indices[0].to(rank.device)))]
            for table, found in results:
                expected = rows[table].view(torch.uint8)[indices[table]].view(dtype)
                assert_same_bits(found.x, expected.flatten(1))
                if scales:
                    assert_same_bits(found.scales, factors[table][indices[table]].flatten(1))
            if scales and tokens and trial == 1:
                assert waits[0]().scales.stride() == (1, -(-tokens // 4) * 4)
        tables.barrier()


@pytest.mark.parametrize(
    ("ranks", "hidden", "dtype", "scales", "on_host"),
    [
        (4, 128, torch.bfloat16, 0, False),
        (3, 256, torch.float8_e4m3fn, 2, True),
        (2, 5, torch.uint8, 3, False),
        (5, 7001, torch.float32, 1, True),
    ],
    ids=str,
)
def test_look_ups_give_the_indexed_rows(transfer_pool, ranks, hidden, dtype, scales, on_host):
    transfer_pool.run(ranks, look_up, hidden, dtype, scales, on_host)


def look_up_alone(rank):
    with Tables(rank.group, entries=2, hidden=1, dtype=torch.int64, **options_of(rank)) as tables:
        tables.write(torch.tensor([[2 * rank.rank], [2 * rank.rank + 1]]))
        if rank.rank == 0:
            indices = torch.tensor([[5, 0, 3]], device=rank.device)
            assert_same_bits(tables.look_up(indices).x, indices)
        tables.barrier()


def test_within_a_node_no_other_rank_takes_part(node_pool):
    node_pool.run(3, look_up_alone)


def look_too_far(rank, index):
    with Tables(rank.group, entries=10, hidden=8, **options_of(rank)) as tables:
        indices = torch.zeros((4, 2), dtype=torch.int64, device=rank.device)
        indices[3, 1] = index if rank.rank == 1 else 0
        message = rf"look_up failed on rank 1.*indices\[3, 1\] is {index}; with 30 rows"
        with pytest.raises(expertway.BadIdError, match=message):  # noqa: PT012
            tables.look_up(indices)
            tables.barrier()
        dist.barrier(rank.group)


@pytest.mark.parametrize("index", [-1, 30, 1 << 40])
def test_an_index_out_of_range_is_an_error(transfer_pool, index):
    transfer_pool.run(3, look_too_far, index)


def refuse(rank):
    for config, message in [
        ({"entries": 0, "hidden": 1}, "a table has 0 entries"),
        ({"entries": [], "hidden": 1}, "there are no tables"),
        ({"entries": 1 << 60, "hidden": 64}, f"a table has {1 << 60} entries"),
        ({"entries": 1, "hidden": 0}, "a row has 0 bytes"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            Tables(rank.group, **config, **options_of(rank))
    with pytest.raises(expertway.MismatchError, match="the entries of each table"):
        Tables(rank.group, entries=[1 + rank.rank, 2 - rank.rank], hidden=1, **options_of(rank))
    with pytest.raises(
        expertway.MismatchError, match=r"Tables of torch\.bfloat16, and rank 1 has Tables of torch\.float16"
    ):
        Tables(rank.group, entries=1, hidden=1, dtype=[torch.bfloat16, torch.float16][rank.rank], **options_of(rank))
    with Tables(rank.group, entries=2, hidden=4, **options_of(rank)) as tables:
        indices = torch.zeros((1, 1), dtype=torch.int32, device=rank.device)
        for call, message in [
            (lambda: tables.look_up(indices, 1), "table is 1; expected 0 to 0"),
            (lambda: tables.look_up(indices[0]), r"indices has shape \[1\]"),
            (lambda: tables.look_up(indices.float()), "indices has dtype float32"),
            (lambda: tables.look_up(indices, out=indices), "out has dtype torch.int32"),
            (lambda: tables.look_up(indices, out=indices.bfloat16()), "out has 2 bytes; expected 1 rows of 8"),
            (lambda: tables.fetch([indices, indices]), "indices has 2 items"),
            (lambda: tables.write(torch.zeros(2, 4)), r"rows\[0\] is torch.float32 \[2, 4\]; expected torch.bfloat16"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                call()
        assert tables.look_up(indices).x.tolist() == [[0] * 4]


def test_bad_arguments_are_refused_and_lose_nothing(node_pool):
    node_pool.run(2, refuse)

"""`BucketBuffer`, with its sessions and plans."""

import pytest
import torch
import torch.distributed as dist
from trips import assert_refused, timed

import deep_ep
import expertway
from deep_ep import _staging
from support.peers import assert_same_bits, numbers

LENGTHS = [12, 0, 4 * 999]


def whole_numbers(ranks, length, *seed):
    """A row for each rank. Their sum is the same in any order."""
    return numbers((ranks, length), torch.float32, length, *seed).mul(99).round().add(0.0)


def run_all(rank, buffer, buckets, members, trip, **group):
    """Each collective on tensors in the storage, in a batch and alone."""
    seat, size = members.index(rank.rank), len(members)
    terms = [whole_numbers(rank.size, len(bucket), trip)[members] for bucket in buckets]

    def filled():
        return [bucket.copy_(each[seat]) for bucket, each in zip(buckets, terms, strict=True)]

    sums = buffer.all_reduce(filled(), scale=0.5, **group).wait()
    for found, bucket, each in zip(sums, buckets, terms, strict=True):
        assert torch.equal(bucket.cpu(), each.sum(0) / 2)
        assert_same_bits(found, bucket)

    event = buffer.reduce_scatter(filled(), ("fp32", "bf16")[trip % 2], 2.0, **group)
    assert event.num_sms == buffer.get_theoretical_num_sms("reduce_scatter", **group)
    shards = event.wait()
    assert event.wait() is None
    for found, each in zip(shards, terms, strict=True):
        assert torch.equal(found.cpu(), 2 * each.sum(0).tensor_split(size)[seat])

    for found, bucket, each in zip(buffer.all_gather(shards, **group).wait(), buckets, terms, strict=True):
        assert torch.equal(bucket.cpu(), 2 * each.sum(0))
        assert_same_bits(found, bucket)

    halves = numbers((size, 2 * len(buckets[-1]) // size), torch.bfloat16, trip)
    found = buffer.all_gather(halves[seat].to(rank.device), buckets[-1], **group).wait()
    assert_same_bits(found, halves.flatten())
    assert found.data_ptr() == buckets[-1].data_ptr()


def use_planned_buckets(rank):
    plan = deep_ep.BufferAllocator()
    buckets = [plan.allocate((length,), torch.float32) for length in LENGTHS]
    assert (buckets[0].is_meta, plan.materialized, plan.num_bytes) == (True, False, 4 << 20)
    buffer = deep_ep.BucketBuffer(rank.group, plan, **timed(rank))
    assert (plan.materialized, buffer.num_bytes, buffer.groups) == (True, 4 << 20, [rank.group])
    assert buckets[-1].data_ptr() == buffer.storage.data_ptr() + (2 << 20)
    for trip in range(2):
        with torch.inference_mode(trip == 0):
            run_all(rank, buffer, buckets, list(range(rank.size)), trip)
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def test_collectives_work_in_place(brief_pool):
    brief_pool.run(4, use_planned_buckets)


class Pair:
    """Two ranks, with mpi4py's methods. A new torch group would need the pool's idle processes."""

    def __init__(self, path, seat):
        self._store, self._seat, self._calls = dist.FileStore(str(path), 2), seat, 0

    def Get_rank(self):
        return self._seat

    def Get_size(self):
        return 2

    def allgather(self, mine):
        self._calls += 1
        self._store.set(f"{self._calls} {self._seat}", mine)
        return [self._store.get(f"{self._calls} {seat}") for seat in range(2)]


def use_two_groups(rank, folder):
    """A pair has the ranks of one parity, which two nodes split."""
    members, pair = [rank.rank % 2, rank.rank % 2 + 2], Pair(folder / str(rank.rank % 2), rank.rank // 2)
    for groups in ([rank.group, pair], (pair, rank.group)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_staging, "_MOST_BYTES", 5000)  # The last bucket takes several pieces.
            buffer = deep_ep.BucketBuffer(groups, 4 * sum(LENGTHS), **timed(rank))
        buckets = buffer.storage.view(torch.float32).split(LENGTHS)
        for trip in range(2):
            run_all(rank, buffer, buckets, members, trip, group=pair)
            run_all(rank, buffer, buckets, list(range(rank.size)), trip + 2, group=rank.group)
        refuse_to_stage(buffer, buckets[0], groups[1])
        for group in groups:
            buffer.barrier(with_cpu_sync=True, group=group)
        buffer.destroy()


def refuse_to_stage(buffer, x, group):
    assert_refused(
        {
            "group is None": lambda: buffer.all_reduce(x),
            "share memory": lambda: buffer.all_reduce([x, x[4:]], group=group),
            "torch.int32": lambda: buffer.all_reduce([x[:4], x[4:].view(torch.int32)], group=group),
        }
    )


def test_every_group_can_use_the_storage(brief_pool, tmp_path):
    brief_pool.run(4, use_two_groups, tmp_path)


def use_sessions(rank):
    buffer = deep_ep.BucketBuffer(rank.group, 1 << 12, **timed(rank))
    for trip in range(3):
        terms = whole_numbers(rank.size, 6 * rank.size, trip)
        x = terms[rank.rank].to(rank.device, copy=True).view(-1, 3).requires_grad_()
        out = torch.empty((rank.size, *x.shape), device=rank.device)
        with buffer.session() as session:
            whole, inside = session.allocate([(rank.size, x.numel()), x.shape])
            assert [each.data_ptr() - buffer.storage.data_ptr() for each in (whole, inside)] == [0, 256]
            events = [
                buffer.all_reduce([x.T, inside.copy_(x.detach())]),
                buffer.reduce_scatter(x),
                buffer.all_gather(x),
                buffer.all_gather([x, x], [out, whole]),
            ]
        (transposed, summed), shard, gathered, given = (event.wait() for event in events)
        total = terms.sum(0)
        assert torch.equal(transposed.cpu(), total.view(-1, 3).T.flatten())
        assert torch.equal(summed.cpu(), total)
        assert summed.data_ptr() == inside.data_ptr()
        assert torch.equal(shard.cpu(), total.chunk(rank.size)[rank.rank])
        assert (given[0] is out, given[1] is whole) == (True, True)
        for found in (gathered, out, whole):
            assert_same_bits(found.flatten(), terms.flatten())
        assert_same_bits(x.detach().flatten(), terms[rank.rank])
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def test_a_session_takes_tensors_from_anywhere(brief_pool):
    brief_pool.run(3, use_sessions)


def refuse(rank):
    buffer = deep_ep.BucketBuffer(rank.group, 64, **timed(rank))
    x, outside = buffer.storage.view(torch.float32), torch.zeros(16, device=rank.device)
    plan = deep_ep.BufferAllocator()
    plan.allocate((1,), torch.uint8)
    assert_refused(
        {
            "allocation_plan_or_num_bytes is 1.5": lambda: deep_ep.BucketBuffer(rank.group, 1.5),
            "at least one group": lambda: deep_ep.BucketBuffer([], 64),
            "storage has 64 bytes": lambda: plan.materialize(buffer.storage),
            r"srcs\[1\] is not in the buffer's storage": lambda: buffer.all_reduce([x, outside]),
            r"dsts\[0\] is not in the buffer's storage": lambda: buffer.all_gather(x[:8], outside),
            r"srcs\[0\] has strides \[2\]": lambda: buffer.all_reduce(x[::2]),
            "3 elements, which do not divide": lambda: buffer.reduce_scatter(x[:3]),
            "comm_precision is 'fp8'": lambda: buffer.reduce_scatter(x, "fp8"),
            "puts the result at bytes": lambda: buffer.all_gather(x),
            r"dsts\[0\] has 64 bytes; expected 16 for each": lambda: buffer.all_gather(outside[:4], x),
            "dsts has 0 tensors": lambda: buffer.all_gather(x, []),
            "group is 'other'": lambda: buffer.all_reduce(x, group="other"),
            "op is 'broadcast'": lambda: buffer.get_theoretical_num_sms("broadcast"),
        }
    )
    with buffer.session() as session:
        assert_refused(
            {
                "do not nest": buffer.session().__enter__,
                "needs 128 bytes, but the session has 64 left": lambda: buffer.all_gather(outside),
            }
        )
    assert_refused({"session is not open": lambda: session.allocate((1,))})
    assert buffer.all_reduce(x.fill_(1)).wait().eq(2).all()
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()
    assert_refused({"closed": lambda: buffer.all_reduce(x)})


def test_bad_arguments_are_refused(node_pool):
    node_pool.run(2, refuse)


def stage_unequal_lengths(rank, path):
    other = Pair(path, rank.rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_staging, "_MOST_BYTES", 128)
        buffer = deep_ep.BucketBuffer([rank.group, other], 256, **timed(rank))
    with pytest.raises(expertway.MismatchError, match="the kind of call"):  # noqa: PT012
        buffer.all_reduce(buffer.storage.view(torch.float32)[32 * rank.rank :], group=other)
        buffer.barrier(with_cpu_sync=True, group=other)
    dist.barrier(rank.group)


def test_ranks_with_unequal_numbers_of_pieces_fail(node_pool, tmp_path):
    node_pool.run(2, stage_unequal_lengths, tmp_path / "pair")

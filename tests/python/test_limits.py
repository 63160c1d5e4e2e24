"""Counters that wrap, offsets past 32 bits, and the widest group."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support.cluster import ONE_NODE, Cluster
from support.compare import assert_same
from support.pool import DEADLINE, SMALLEST_WINDOW, TIMEOUT, new_exchange, shared_exchange
from support.thread_group import thread_groups
from support.trial import Trial, run_trips, verify_all
from support.trip import Trip


def cross_a_wrap(rank, first_call):
    small = Trip(tokens=9, hidden=64)
    streamed = Trip(tokens=(1100, 5, 0), hidden=512, topk=2, weights="late", guarded=False)
    trips = [
        small,
        replace(small, max_tokens=9, split=True, weights="late"),
        streamed,
        replace(small, layout="compact"),
    ]
    with new_exchange(rank, first_call=first_call, window_bytes=SMALLEST_WINDOW[rank.device.type]) as exchange:
        run_trips(rank, *(replace(trip, seed=seed) for seed, trip in enumerate(trips + trips[:2])), exchange=exchange)


@pytest.mark.parametrize(("wrap", "below"), [(2**15, 3), (2**16, 4), (3 * 2**15, 6), (2**32, 5), (2**63, 2)])
def test_call_numbers_cross_a_wrap(pool, wrap, below):
    pool.run(3, cross_a_wrap, wrap - below)


def meet_the_same_tags_again(rank):
    exchange = shared_exchange(rank)
    old, new = (Trial(rank, Trip(max_tokens=16, weights="late", seed=seed)) for seed in range(2))
    old.run(exchange)
    for _ in range(2**16 - 2):
        exchange.barrier()
    for call in (new.dispatch, new.combine):
        exchange.synchronize()
        if rank.rank == 1:
            time.sleep(0.02)  # Rank 0 now polls words that were last written a whole cycle of tags ago.
        call(exchange)
    verify_all(exchange, old, new)


@pytest.mark.parametrize("where", [ONE_NODE, Cluster(2)], ids=["one node", "two nodes"])
def test_old_words_are_not_taken_for_new_ones(node_pool, where):
    node_pool.across(where).run(2, meet_the_same_tags_again, deadline=4 * DEADLINE)


HUGE_TOKENS, HUGE_HIDDEN = 150_000, 7168
HUGE_BYTES = 12 << 30


def numbered_rows(index, width):
    """Rows that spell out their number, in digits that BF16 holds exactly."""
    digits = torch.stack([index % 128, index // 128 % 128, index // 128**2, index % 251], 1).bfloat16()
    return digits.repeat(1, width // 4)


def pass_4_gib(rank):
    x = torch.empty(HUGE_TOKENS, HUGE_HIDDEN, dtype=torch.bfloat16, device=rank.device)
    index = rank.rank * HUGE_TOKENS + torch.arange(HUGE_TOKENS)
    x.view(torch.int64).copy_(numbered_rows(index, 4).view(torch.int64).to(rank.device))
    ids = torch.zeros(HUGE_TOKENS, 1, dtype=torch.int32).to(rank.device)
    if rank.device.type == "cuda":
        torch.cuda.synchronize()
    # Faulting in this much host memory can hold a rank up for many seconds.
    with new_exchange(rank, timeout=TIMEOUT if rank.device.type == "cuda" else DEADLINE) as exchange:
        batch = exchange.dispatch(x, ids, experts=2)
        out = exchange.combine(batch.x, batch, out=x.zero_())
        exchange.synchronize()

    boundaries = [size // (2 * HUGE_HIDDEN) for size in (2**31, 2**32)]
    near = [row + step for row in (1, HUGE_TOKENS, 2 * HUGE_TOKENS - 2, *boundaries) for step in (-1, 0, 1)]
    for row in [*near, *range(0, 2 * HUGE_TOKENS, 9973)]:
        expected = numbered_rows(torch.tensor([row]), HUGE_HIDDEN)[0]
        if rank.rank == 0:
            assert_same(f"batch.x[{row}]", batch.x[row], expected)
        if row // HUGE_TOKENS == rank.rank:
            assert_same(f"combined[{row % HUGE_TOKENS}]", out[row % HUGE_TOKENS], expected)
    return batch.counts.tolist()


def free_bytes(rank):
    if rank.device.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    available = 1024 * int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return available if limit == "max" else min(available, int(limit))


def test_outputs_past_4_gib(pool):
    (free,) = pool.run(1, free_bytes)
    if free < HUGE_BYTES:
        pytest.skip(f"needs {HUGE_BYTES >> 30} GiB of memory, and {free >> 30} are free")
    assert pool.run(2, pass_4_gib, deadline=3 * DEADLINE) == [[2 * HUGE_TOKENS], [0]]


def run_as_threads(process, size, trips):
    def run(group):
        rank = process._replace(group=group, rank=group.Get_rank(), size=size)
        with new_exchange(rank, window_bytes=1 << 20, timeout=DEADLINE / 2) as exchange:
            return len(run_trips(rank, *trips, exchange=exchange))

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, thread_groups(size)))


def test_72_ranks(cpu_pool):
    trip = Trip(tokens=3, hidden=32, experts=150, topk=8)
    trips = [trip, replace(trip, layout="compact", max_tokens=3, sum="by_column", dtype=torch.float32, seed=1)]
    assert cpu_pool.run(1, run_as_threads, 72, trips) == [[2] * 72]

"""`enable_shrink` and the mask calls."""

import pytest
import torch
import torch.distributed as dist
from trips import MAX_TOKENS, Trip, check_low_latency_step, low_latency_step, v1_buffer

import deep_ep


def mask_of(buffer, rank):
    status = torch.full((rank.size,), 7, dtype=torch.int32, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def step_without(rank, buffer, seed, lost):
    trip = Trip(rank, seed, fp8="float")
    outputs = low_latency_step(buffer, trip)
    for peer in lost:
        trip.all_ids[peer].fill_(-1)
        trip.owners[trip.owners == peer] = -1
    check_low_latency_step(trip, outputs, relayed=False)
    assert mask_of(buffer, rank) == [peer in lost for peer in range(rank.size)]


def shrink_and_rejoin(rank):
    """Rank 3 is masked by hand, and rank 1 misses a cleaning."""
    buffer = deep_ep.Buffer(rank.group, enable_shrink=True, device=rank.device, timeout=1.5)
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_update_mask_buffer(1, False)
    step_without(rank, buffer, 1, [])
    dist.barrier(rank.group)
    if rank.rank != 3:
        buffer.low_latency_update_mask_buffer(3, True)
        step_without(rank, buffer, 2, [3])
    if rank.rank in (0, 2):
        buffer.clean_low_latency_buffer(MAX_TOKENS, 256, 12)
        assert mask_of(buffer, rank) == [0, 1, 0, 1]
        step_without(rank, buffer, 3, [1, 3])
        with pytest.raises(ValueError, match=r"ranks \[1, 3\] have missed calls.*rejoin"):
            buffer.low_latency_clean_mask_buffer()
        with pytest.raises(ValueError, match=r"ranks \[3\] have missed calls"):
            buffer.low_latency_update_mask_buffer(3, False)
    buffer.rejoin()
    step_without(rank, buffer, 4, [])
    buffer.destroy()


def test_a_buffer_shrinks_and_rejoins(pool):
    pool.run(4, shrink_and_rejoin)


def ask_for_a_mask(rank):
    with pytest.raises(ValueError, match="without enable_shrink"):
        mask_of(v1_buffer(rank), rank)
    with pytest.raises(ValueError, match="rank_to_mask is 1; expected 0 to 0"):
        v1_buffer(rank, enable_shrink=True).low_latency_update_mask_buffer(1)


def test_bad_mask_calls_are_refused(cpu_pool):
    cpu_pool.run(1, ask_for_a_mask)

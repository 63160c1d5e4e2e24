"""Calls that DeepEP refuses, or on which it hangs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from trips import (
    TIMEOUT,
    Trip,
    check_low_latency_step,
    check_v2_step,
    low_latency_step,
    normal_dispatch,
    normal_trip,
    v1_buffer,
    v2_buffer,
    v2_dispatch,
    v2_step,
)

import deep_ep
import expertway
from expertway.launch import Rank
from support.compare import assert_same


def all_modes(old, new, trip, max_tokens=9):
    normal_trip(old, trip)
    check_low_latency_step(trip, low_latency_step(old, trip, max_tokens), max_tokens)
    for expand in (False, True):
        for sync in (False, True):
            outputs = v2_step(new, trip, do_expand=expand, do_cpu_sync=sync, num_max_tokens_per_rank=max_tokens)
            check_v2_step(trip, outputs)


def shapes(rank):
    old, new = v1_buffer(rank), v2_buffer(rank)
    cases = [
        {"hidden": 2880, "fp8": "float"},
        {"hidden": 8192},
        {"hidden": 100},
        {"hidden": 64, "experts": 256, "topk": 40},
        {"hidden": 8, "experts": 4096},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"repeats": True},
        {"tokens": [0, 9, 0]},
        {"tokens": 0},
    ]
    for seed, case in enumerate(cases):
        all_modes(old, new, Trip(rank, seed, **{"tokens": [9, 4, 7], **case}))


def test_any_shape_on_three_ranks(pool):
    pool.run(3, shapes)


def rank_count(rank):
    all_modes(v1_buffer(rank), v2_buffer(rank), Trip(rank, 1, 9, experts=23))


@pytest.mark.parametrize("ranks", [1, 5, 8])
def test_any_rank_count(pool, ranks):
    pool.run(ranks, rank_count)


def test_beyond_eight_ranks():
    """Threads stand in for the ranks, since the pool has only eight."""
    ranks = 9
    barrier, slots = threading.Barrier(ranks, timeout=TIMEOUT), [None] * ranks

    def run(index):
        def allgather(mine):
            barrier.wait()
            slots[index] = mine
            barrier.wait()
            return list(slots)

        comm = SimpleNamespace(Get_rank=lambda: index, Get_size=lambda: ranks, allgather=allgather)
        rank = Rank(comm, index, ranks, torch.device("cpu"))
        buffer, trip = v1_buffer(rank), Trip(rank, 1, experts=18)
        normal_trip(buffer, trip)
        per_block = buffer.get_dispatch_layout(trip.ids, 18)[1]
        assert per_block.tolist() == [(trip.owners // 8 == block).any(1).sum() for block in range(2)]
        handle = normal_dispatch(buffer, trip)[4]
        assert (len(handle), handle[0].dtype) == (10, torch.bool)
        assert_same("running count", handle[-4], trip.source_ends())

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(run, range(ranks)))


def other_input_types(rank):
    def strided(tensor):
        return tensor.t().contiguous().t()

    old, new = v1_buffer(rank), v2_buffer(rank)
    for seed, id_type in enumerate((torch.int32, torch.int64)):
        trip = Trip(rank, seed, 9)
        trip.all_weights = [weights.bfloat16().float() for weights in trip.all_weights]
        trip.x = trip.plain_x = strided(trip.x)
        trip.ids, trip.weights = strided(trip.ids.to(id_type)), strided(trip.weights.bfloat16())
        all_modes(old, new, trip)
    recv_x, _, weights, _, handle, _ = normal_dispatch(old, trip)
    out, returned, _ = old.combine(strided(trip.rank_experts(recv_x)), handle, strided(weights.bfloat16()))
    trip.check_combined(out, "by_rank", per_rank=True)
    trip.check_returned_weights(returned)


def test_strided_inputs_and_other_types_of_ids_and_weights(pool):
    pool.run(2, other_input_types)


def many_tokens(rank):
    trip = Trip(rank, 1, [1501, 1100], hidden=32)
    all_modes(v1_buffer(rank), v2_buffer(rank, num_max_tokens_per_rank=8), trip, 1501)


def test_more_tokens_than_the_buffers_were_made_for(pool):
    pool.run(2, many_tokens)


def odd_budgets(rank):
    buffer, trip = v1_buffer(rank), Trip(rank, 1)
    recv_x, _, _, _, handle, _ = normal_dispatch(buffer, trip, config=deep_ep.Config(3))
    for sms in (0, 1, 7, 1000):
        out, _, _ = buffer.combine(trip.rank_experts(recv_x), handle, config=deep_ep.Config(sms))
        trip.check_combined(out, "by_rank", per_rank=True)


def test_sm_budgets_may_be_odd_and_differ_between_calls(pool):
    pool.run(2, odd_budgets)


def global_settings(rank):
    trip = Trip(rank, 1, 9)
    torch._C._set_deterministic_algorithms(True)  # The public function first imports the compiler, for seconds.
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            old, new = v1_buffer(rank), v2_buffer(rank)
            recv_x, ids, weights, _, handle, _ = normal_dispatch(old, trip)
            returned = old.combine(recv_x, handle, weights)[1]
            slabs = low_latency_step(old, trip)
            expanded = v2_step(new, trip, do_expand=True)
    finally:
        torch._C._set_deterministic_algorithms(False)
        torch.set_default_dtype(torch.float32)
    trip.check_compact(recv_x, ids, weights)
    trip.check_returned_weights(returned)
    check_low_latency_step(trip, slabs)
    check_v2_step(trip, expanded)


def test_results_do_not_depend_on_torch_settings(pool):
    pool.run(2, global_settings)


def failures(rank):
    def fails(error, buffer, call):
        def call_and_wait():
            call(buffer)
            buffer.runtime.exchange.synchronize()

        with pytest.raises(error):
            call_and_wait()
        torch.distributed.barrier(rank.group)

    trip, wider = Trip(rank, 1, 16), Trip(rank, 1, 16, hidden=256 << rank.rank)
    fails(expertway.CapacityError, v1_buffer(rank), lambda buffer: normal_dispatch(buffer, trip, num_worst_tokens=4))
    fails(expertway.MismatchError, v2_buffer(rank), lambda buffer: v2_dispatch(buffer, wider))
    buffer = deep_ep.Buffer(rank.group, device=rank.device, timeout=0.2)
    if rank.rank == 0:
        fails(expertway.PeerTimeoutError, buffer, lambda buffer: normal_dispatch(buffer, trip))
    else:
        torch.distributed.barrier(rank.group)
    normal_trip(v1_buffer(rank), trip)


def test_overflow_mismatch_and_timeout_raise_and_spare_the_device(pool):
    pool.run(2, failures)

"""A low-latency combine with `overlap`, in both sets of arguments."""

import pytest
import torch
from trips import MAX_TOKENS, Trip, low_latency_dispatch, v1_buffer

from expertway import InvalidArgumentError
from support.producer import Producer

VALUE = 7
BLOCK_M = 10


def combine_early(rank, by_block):
    buffer = v1_buffer(rank)
    for seed, flag in enumerate((None, "return_recv_hook", "async_finish")):
        trip = Trip(rank, seed)
        recv_x, counts, handle, _, _ = low_latency_dispatch(buffer, trip)
        y, experts, blocks = trip.slab_experts(recv_x), len(counts), -(-rank.size * MAX_TOKENS // BLOCK_M)
        if by_block:
            flat = counts.new_zeros(experts * blocks + 5)
            signals = flat[:-5].view(experts, blocks)
            options = {"packed_recv_count": counts, "comp_signal": flat, "block_m": BLOCK_M, "threshold": VALUE}
        else:
            signals = torch.zeros_like(counts)
            options = {"src_signals": signals.view(torch.uint32), "src_signal_expect_value": VALUE}
        options |= {flag: True} if flag else {}
        with Producer(rank, y, counts, handle.routing.offsets, signals, VALUE, BLOCK_M if by_block else None).running():
            out, event, hook = buffer.low_latency_combine(y, trip.ids, trip.weights, handle, overlap=True, **options)
            if flag:
                (hook or event.current_stream_wait)()
        trip.check_combined(out, "at_home" if flag else "by_rank", weighted=True)


@pytest.mark.parametrize("by_block", [False, True], ids=["src_signals", "comp_signal"])
def test_no_row_is_read_before_its_signal(pool, by_block):
    pool.run(2, combine_early, by_block)


def refuses_bad_arguments(rank):
    buffer, trip = v1_buffer(rank), Trip(rank, 1)
    recv_x, counts, handle, _, _ = low_latency_dispatch(buffer, trip)
    for message, options in {
        "but got neither": {},
        "but got both": {"src_signals": counts, "comp_signal": counts},
        "block_m is 0": {"comp_signal": counts, "block_m": 0},
        r"comp_signal has shape \[12\] .* at least 24": {"comp_signal": counts, "block_m": 16},
        "sms is -1": {"comp_signal": counts, "num_sms": -1},
    }.items():
        with pytest.raises(InvalidArgumentError, match=message):
            buffer.low_latency_combine(recv_x, trip.ids, trip.weights, handle, overlap=True, **options)


def test_bad_arguments_are_refused(cpu_pool):
    cpu_pool.run(1, refuses_bad_arguments)

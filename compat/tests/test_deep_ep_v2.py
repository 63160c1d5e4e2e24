"""`ElasticBuffer` and `EPBuffer`, call by call."""

import itertools

import pytest
import torch
from trips import (
    MAX_TOKENS,
    Trip,
    check_v2_combine,
    check_v2_dispatch,
    check_v2_step,
    v2_buffer,
    v2_dispatch,
    v2_experts,
    v2_step,
)

import deep_ep
from support.compare import assert_same, bits
from support.reference import round_up

ALIGNMENT = 6


def every_mode(rank, multiple_reduction):
    buffer = v2_buffer(rank, allow_multiple_reduction=multiple_reduction)
    for seed, (expand, sync, fp8) in enumerate(itertools.product((0, 1), (0, 1), (None, "float"))):
        trip = Trip(rank, seed, topk=4, fp8=fp8)
        stats = torch.ones(trip.end - trip.first, dtype=torch.int32, device=rank.device)
        options = {"do_expand": expand, "use_tma_aligned_col_major_sf": expand}
        outputs = v2_step(
            buffer,
            trip,
            expert_alignment=ALIGNMENT,
            do_cpu_sync=sync,
            cumulative_local_expert_recv_stats=stats,
            **options,
        )
        check_v2_step(trip, outputs, multiple_reduction=multiple_reduction)
        recv_x, _, weights, handle, _, _ = outputs
        assert torch.equal(stats.cpu(), trip.place().counts + 1)
        assert len(weights) == (handle.num_expanded_tokens if expand else handle.num_recv_tokens)
        if fp8:
            assert recv_x[1].stride() == ((1, round_up(len(weights), 4)) if expand else (2, 1))
        check_handle(trip, handle, sync)

        *cached, _ = buffer.dispatch(trip.x, topk_weights=trip.weights, handle=handle, **options)
        assert cached[3] is handle
        check_v2_dispatch(trip, *cached)
        bias = (torch.randn_like(trip.plain_x), torch.randn_like(trip.plain_x))
        out, returned, _ = buffer.combine(v2_experts(trip, cached[0], handle), handle, bias=bias)
        check_v2_combine(trip, out, handle, multiple_reduction=multiple_reduction, bias=bias)
        assert returned is None


def check_handle(trip, handle, sync):
    placed, tokens, local = trip.place(alignment=ALIGNMENT), trip.received_tokens(), trip.end - trip.first
    most = trip.rank.size * MAX_TOKENS
    most_expanded = round_up(most * min(trip.topk, local) + (ALIGNMENT - 1) * local, ALIGNMENT)
    sizes = (len(tokens), placed.rows, trip.aligned_counts(ALIGNMENT)) if sync else (most, most_expanded, [])
    assert (handle.num_recv_tokens, handle.num_expanded_tokens, handle.num_recv_tokens_per_expert_list) == sizes
    assert (handle.num_experts, handle.num_max_tokens_per_rank) == (trip.experts, MAX_TOKENS)
    assert_same("counts", handle.num_unaligned_recv_tokens_per_expert, placed.counts.int())

    metadata = handle.recv_src_metadata.cpu()
    assert metadata.shape == (handle.num_recv_tokens, trip.topk + 2)
    rows = torch.full((len(tokens), trip.topk), -1)
    rows[torch.searchsorted(tokens, placed.token), placed.column] = placed.row
    home, index = (each[tokens] for each in trip.origins())
    last_column = trip.topk - 1 - (rows >= 0).flip(1).int().argmax(1)
    expected = torch.column_stack([home * MAX_TOKENS + index, home * trip.topk + last_column, rows]).int()
    known = trip.topk + 2 if handle.do_expand else 2
    assert_same("recv_src_metadata", metadata[: len(tokens), :known], expected[:, :known])
    if not handle.do_expand:
        assert_same("psum", handle.psum_num_recv_tokens_per_expert, placed.offsets[1:].int())


@pytest.mark.parametrize("multiple_reduction", [True, False])
def test_every_mode(pool, multiple_reduction):
    pool.run(4, every_mode, multiple_reduction)


def zero_padding(rank):
    buffer, trip = v2_buffer(rank), Trip(rank, 1, fp8="float")
    for _ in range(2):  # The second dispatch is given the memory that the first one's outputs dirtied.
        recv_x, _, weights, handle, _ = v2_dispatch(buffer, trip, do_expand=1, do_zero_padding=1, expert_alignment=16)
        trip.check_expanded(recv_x, weights, handle)
        gaps = torch.ones(len(weights), dtype=torch.bool).index_fill(0, trip.place(alignment=16).row, False)
        assert gaps.any()
        assert not any(bits(part).cpu()[gaps].any() for part in (*recv_x, weights))
        assert all(bits(part).fill_(1).all() for part in (*recv_x, weights))
        del recv_x, weights


def test_zero_padding(pool):
    pool.run(2, zero_padding)


def handle_ids(rank):
    buffer, trip = v2_buffer(rank), Trip(rank, 2)
    assert v2_dispatch(buffer, trip, do_handle_copy=False)[3].topk_idx is trip.ids
    with torch.inference_mode():
        handle = v2_dispatch(buffer, trip)[3]
        copy = handle.topk_idx
    trip.ids.fill_(0)
    assert handle.topk_idx is copy
    assert_same("topk_idx", copy, trip.all_ids[rank.rank])
    handle.recv_src_metadata = "mine"
    assert handle.recv_src_metadata == "mine"


def test_handle_copies_ids_on_request_and_can_be_written(pool):
    pool.run(2, handle_ids)


def deferred(rank):
    buffer = v2_buffer(rank, deep_ep.EPBuffer)
    defer = {"async_with_compute_stream": True, "defer_epilogue": True}
    for seed, (expand, sync) in enumerate(itertools.product((False, True), repeat=2)):
        trip = Trip(rank, seed)
        event = v2_dispatch(buffer, trip, do_expand=expand, do_cpu_sync=sync, previous_event=buffer.capture(), **defer)
        recv_x, ids, weights, handle = event.wait()
        assert event.wait() is None
        y = v2_experts(trip, recv_x, handle)
        check_v2_step(trip, (recv_x, ids, weights, handle, *buffer.combine(y, handle, weights, **defer).wait()))
        check_v2_dispatch(trip, *buffer.dispatch(trip.x, handle=handle, do_expand=expand, **defer).wait())

        bias = torch.zeros_like(trip.x)
        event = buffer.combine(y, handle, weights, bias, **defer)
        bias.normal_()
        out, returned = event.current_stream_wait()
        check_v2_combine(trip, out, handle, bias=[bias])
        trip.check_returned_weights(returned)


def test_deferred_calls_give_their_results_at_the_wait(pool):
    pool.run(3, deferred)


def deferred_host_wait(rank):
    buffer, trip = v2_buffer(rank, deep_ep.EPBuffer), Trip(rank, 3)
    for turn in range(rank.size):
        if turn == rank.rank:
            event = v2_dispatch(buffer, trip, async_with_compute_stream=True, defer_epilogue=True)
        torch.distributed.barrier(rank.group)
    check_v2_dispatch(trip, *event.wait())


def test_deferred_dispatch_returns_before_the_peers_have_called(pool):
    pool.run(2, deferred_host_wait)


def barrier(rank, folder):
    buffer = v2_buffer(rank, deep_ep.EPBuffer)
    for turn in range(rank.size):
        if turn == rank.rank:
            (folder / str(turn)).touch()
        buffer.barrier(with_cpu_sync=True)
        assert (folder / str(turn)).exists()


def test_barrier(pool, tmp_path):
    pool.run(3, barrier, tmp_path)

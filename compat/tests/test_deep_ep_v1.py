"""`Buffer`, call by call."""

import pytest
import torch
from trips import (
    MAX_TOKENS,
    Trip,
    check_low_latency_step,
    dequantize,
    low_latency_dispatch,
    normal_dispatch,
    v1_buffer,
)

import expertway
from support import cluster, reference
from support.compare import assert_same


def layout(rank):
    trip = Trip(rank, 1, repeats=True)
    trip.ids[0, 0] = trip.experts
    per_rank, per_block, per_expert, in_rank, event = v1_buffer(rank).get_dispatch_layout(trip.ids, trip.experts)
    ids = trip.ids.cpu()
    expected = (reference.owners(ids, trip.experts, rank.size)[..., None] == torch.arange(rank.size)).any(1)
    assert_same("is_token_in_rank", in_rank, expected)
    assert_same("per rank", per_rank, expected.sum(0).int())
    assert_same("per expert", per_expert, (ids[..., None] == torch.arange(trip.experts)).sum((0, 1)).int())
    nodes = torch.tensor(cluster.current().nodes(rank.size))
    if nodes.any():
        per_node = [expected[:, nodes == node].any(1).sum() for node in nodes.unique()]
        assert_same("per node", per_block, torch.stack(per_node).int())
    else:
        assert per_block is None
    assert event.event is None


def test_layout_counts_repeats_and_ignores_ids_out_of_range(pool):
    pool.run(3, layout)


def normal_mode(rank):
    buffer = v1_buffer(rank)
    for seed, (fp8, worst, biases) in enumerate([(None, 0, 0), ("float", 0, 1), (None, rank.size * MAX_TOKENS, 2)]):
        trip = Trip(rank, seed, fp8=fp8)
        recv_x, ids, weights, counts, handle, _ = normal_dispatch(
            buffer, trip, expert_alignment=6, num_worst_tokens=worst
        )
        tokens = trip.received_tokens()
        assert len(ids) == (worst or len(tokens))
        assert counts == ([] if worst else trip.aligned_counts(6))
        trip.check_compact(recv_x, ids, weights)

        if any(cluster.current().nodes(rank.size)):
            in_rank, _, _, _, _, _, ends, _, _, _ = handle
        else:
            prefix, _, _, source_index, in_rank, _ = handle
            ends = prefix[:, rank.rank]
            assert_same("recv_src_idx", source_index[: len(tokens)], trip.origins()[1][tokens].int())
        assert_same("running count", ends, trip.source_ends())
        assert in_rank.shape == (len(trip.ids), rank.size)

        # Every rank's column counts, not only its owner's.
        bias = [torch.randn_like(trip.plain_x) for _ in range(biases)]
        given = {0: None, 1: bias and bias[0], 2: tuple(bias)}[biases]
        out, summed, _ = buffer.combine(trip.rank_experts(recv_x), handle, torch.ones_like(weights), given)
        trip.check_combined(out, "by_rank", per_rank=True, bias=bias)
        assert_same("summed weights", summed, in_rank.sum(1, keepdim=True).float().expand_as(summed))

        again = buffer.dispatch(trip.x, handle, topk_weights=trip.weights)
        trip.check_compact(again[0], weights=again[2])
        assert (again[1], again[3], again[4]) == (None, None, None)


def test_normal_mode(pool):
    pool.run(4, normal_mode)


def hand_made_mask(rank, with_ids, worst, edited):
    buffer, trip = v1_buffer(rank), Trip(rank, 2)
    random = torch.Generator().manual_seed(3)
    masks = [torch.rand(len(ids), rank.size, generator=random) < 0.5 for ids in trip.all_ids]
    mine = masks[rank.rank].to(rank.device)
    with torch.inference_mode():
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(trip.ids, trip.experts)
        in_rank = in_rank.copy_(mine) if edited else mine
    top = (trip.ids, trip.weights) if with_ids else (None, None)
    recv_x, ids, weights, counts, handle, _ = buffer.dispatch(
        trip.x, None, mine.sum(0).int(), None, in_rank, per_expert, *top, num_worst_tokens=worst
    )
    tokens = torch.cat(masks)[:, rank.rank].nonzero().flatten()
    assert len(recv_x) == (worst or len(tokens))
    assert (ids is not None, weights is not None) == (with_ids, with_ids)
    assert counts == ([] if worst else trip.aligned_counts())
    trip.check_compact(recv_x, ids, weights, tokens=tokens)
    replayed = buffer.dispatch(trip.x, handle, topk_weights=trip.weights)
    trip.check_compact(replayed[0], weights=replayed[2], foreign_weights=not with_ids, tokens=tokens)

    out, summed, _ = buffer.combine(recv_x, handle, torch.ones(len(recv_x), trip.topk, device=rank.device))
    copies = mine.sum(1, keepdim=True).float()
    assert torch.equal(out, (trip.x.float() * copies).bfloat16())
    assert torch.equal(summed, copies.expand_as(trip.weights))


@pytest.mark.parametrize(
    ("with_ids", "worst", "edited"), [(True, 0, False), (False, 0, False), (True, 100, False), (True, 0, True)]
)
def test_routing_follows_a_hand_made_mask(pool, with_ids, worst, edited):
    pool.run(3, hand_made_mask, with_ids, worst, edited)


def finish(event, hook):
    assert event.event is None or hook is None
    if hook is not None:
        assert hook() is None
    elif event.event is not None:
        event.current_stream_wait()


def low_latency_mode(rank, flags):
    buffer = v1_buffer(rank, low_latency_mode=True)
    slab_rows = rank.size * MAX_TOKENS
    for seed, fp8 in enumerate([None, "float", "pow2", "ue8m0"]):
        trip = Trip(rank, seed, hidden=1024, fp8=fp8)
        stats = torch.full((trip.end - trip.first,), 7, dtype=torch.int32, device=rank.device)
        formats = {"round_scale": int(fp8 in ("pow2", "ue8m0")), "use_ue8m0": int(fp8 == "ue8m0")}
        recv_x, counts, handle, event, hook = low_latency_dispatch(
            buffer, trip, cumulative_local_expert_recv_stats=stats, **formats, **flags
        )
        assert (event.event is not None, hook is not None) == ("async_finish" in flags, "return_recv_hook" in flags)
        finish(event, hook)
        assert torch.equal(stats, counts + 7)
        if fp8:
            assert recv_x[1].stride() == (slab_rows * recv_x[1].size(2), 1, slab_rows)
        check_low_latency_handle(trip, handle)

        y = trip.slab_experts(recv_x)
        y[torch.arange(slab_rows, device=rank.device) >= counts[:, None]] = torch.nan
        for zero_copy in (False, True):
            if zero_copy:
                buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
                y.fill_(torch.nan)
            out = torch.empty_like(trip.plain_x)
            returned, event, hook = buffer.low_latency_combine(
                y, trip.ids, trip.weights, handle, zero_copy=zero_copy, out=out, **flags
            )
            finish(event, hook)
            assert returned.data_ptr() == out.data_ptr()
            check_low_latency_step(trip, (recv_x, counts, out), order="at_home" if flags else "by_rank")


def check_low_latency_handle(trip, handle):
    src_info, layout_range, *sizes = handle
    assert sizes == [MAX_TOKENS, trip.plain_x.size(1), trip.experts]
    placed = trip.place("slabs", slab_rows=src_info.size(1))
    assert_same("src_info", src_info.flatten(), trip.origins()[1][placed.token].int(), placed.row)
    for expert, ranges in enumerate(layout_range.tolist()):
        homes = placed.home[placed.expert == expert]
        assert ranges == [int((homes < home).sum() << 32 | (homes == home).sum()) for home in range(trip.rank.size)]


@pytest.mark.parametrize("flags", [{}, {"async_finish": 1}, {"return_recv_hook": 1}], ids=["plain", "async", "hook"])
def test_low_latency_mode(pool, flags):
    pool.run(4, low_latency_mode, flags)


def dropped_after_dispatch(rank):
    buffer, trip = v1_buffer(rank), Trip(rank, 4)
    recv_x, _, handle, _, _ = low_latency_dispatch(buffer, trip)
    trip.ids[:, 1:] = -1
    for ids in (trip.ids, trip.ids.clone()):
        out, _, _ = buffer.low_latency_combine(recv_x, ids, trip.weights, handle)
        assert torch.equal(out, (dequantize(trip.x) * (trip.weights * (ids >= 0))[:, :1]).bfloat16())


def test_choices_dropped_before_a_low_latency_combine_are_left_out(pool):
    pool.run(2, dropped_after_dispatch)


def send_halves_wait_for_nobody(rank):
    """Rank 1 starts each call only after rank 0's send half has run."""
    buffer, trip = v1_buffer(rank), Trip(rank, 5)

    def in_turn(send):
        for turn in range(rank.size):
            if turn == rank.rank:
                results = send()
                trip.ids.cpu()  # Waits for the stream.
            torch.distributed.barrier(rank.group)
        results[-1]()
        return results

    recv_x, counts, handle, _, _ = in_turn(lambda: low_latency_dispatch(buffer, trip, return_recv_hook=True))
    y = trip.slab_experts(recv_x)
    out, _, _ = in_turn(lambda: buffer.low_latency_combine(y, trip.ids, trip.weights, handle, return_recv_hook=True))
    check_low_latency_step(trip, (recv_x, counts, out), order="at_home")


def test_send_halves_wait_for_nobody(pool):
    pool.run(2, send_halves_wait_for_nobody)


def hooks_beyond_the_window(rank):
    tokens = 320
    buffer, trip = v1_buffer(rank), Trip(rank, 6, tokens, hidden=8192, experts=8, topk=8)
    assert expertway.window_bytes_for(rank.size, tokens, 2 * 8192, 8) > expertway.DEFAULT_WINDOW_BYTES
    recv_x, _, handle, _, hook = low_latency_dispatch(buffer, trip, tokens, return_recv_hook=True)
    trip.plain_x.zero_()
    hook()
    ones = torch.ones_like(trip.weights)
    out, _, hook = buffer.low_latency_combine(recv_x, trip.ids, ones, handle, return_recv_hook=True)
    recv_x.zero_()
    hook()
    assert_same("combined_x", out, trip.all_x[rank.rank] * (trip.owners >= 0).sum(1, keepdim=True))


def test_rows_may_be_overwritten_before_the_hook_even_beyond_the_window(pool):
    pool.run(2, hooks_beyond_the_window)

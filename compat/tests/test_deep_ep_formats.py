"""The low-latency calls with NVFP4 rows, and with `use_logfmt`."""

import torch
from trips import Trip, capture, gain, low_latency_dispatch, v1_buffer

from support import block_formats, cluster, reference
from support.compare import assert_same

MAX_TOKENS = 70  # Slabs of two tiles, the second partly used.


def check_nvfp4(trip, recv_x, counts, global_scale=None, ue8m0=False):
    rows, scales = recv_x
    experts, slab, hidden = trip.end - trip.first, trip.rank.size * MAX_TOKENS, trip.plain_x.shape[1]
    assert (rows.shape, rows.dtype) == ((slab, hidden // 2, experts), torch.uint8)
    assert (scales.shape, scales.dtype) == (
        (32, 4, 2, 4, hidden // 64, experts),
        torch.int8 if ue8m0 else torch.float8_e4m3fn,
    )
    assert rows.permute(2, 0, 1).is_contiguous()
    assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()

    placed = trip.place("slabs", slab_rows=slab)
    assert_same("counts", counts, placed.counts.int())
    sent, sent_scales = block_formats.cast(torch.cat(trip.all_plain), "nvfp4_ue8m0" if ue8m0 else "nvfp4", global_scale)
    row, expert, group = (placed.row % slab)[:, None], placed.expert[:, None], torch.arange(hidden // 16)
    assert row.max() >= 128
    assert_same("rows", rows.cpu()[row[:, 0], :, expert[:, 0]], sent[placed.token])
    arrived = scales.view(torch.uint8).cpu()[row % 32, row % 128 // 32, row // 128, group % 4, group // 4, expert]
    assert_same("scales", arrived, sent_scales.view(torch.uint8)[placed.token])


def dispatch_nvfp4(rank):
    buffer, trip = v1_buffer(rank), Trip(rank, 1, tokens=MAX_TOKENS, experts=6, topk=5)
    scale = torch.tensor(300.0, device=rank.device)

    def dispatch(**options):
        return buffer.low_latency_dispatch(trip.plain_x, trip.ids, MAX_TOKENS, trip.experts, use_nvfp4=True, **options)

    # SGLang gives one number, and vLLM one for each local expert.
    for given in (scale, scale.repeat(2)):
        recv_x, counts, handle, _, hook = dispatch(use_fp8=False, x_global_scale=given, return_recv_hook=True)
        hook()
        check_nvfp4(trip, recv_x, counts, 300.0)
    y = torch.ones(2, rank.size * MAX_TOKENS, 256, dtype=torch.bfloat16, device=rank.device)
    out, _, _ = buffer.low_latency_combine(y, trip.ids, torch.ones_like(trip.weights), handle)
    assert_same("combined", out, (trip.ids >= 0).sum(1, keepdim=True).expand(-1, 256).bfloat16())

    replay = capture(rank, lambda: dispatch(x_global_scale=scale)[:2])
    scale.fill_(7.0)
    check_nvfp4(trip, *replay(), 7.0)

    for given in (None, scale):
        recv_x, counts, _, _, hook = dispatch(use_ue8m0_for_sf=True, x_global_scale=given, return_recv_hook=True)
        hook()
        check_nvfp4(trip, recv_x, counts, ue8m0=True)


def test_nvfp4_dispatch(pool):
    pool.run(3, dispatch_nvfp4)


def combine_with_logfmt(rank):
    buffer, trip = v1_buffer(rank), Trip(rank, 2)
    recv_x, _, handle, _, _ = low_latency_dispatch(buffer, trip)
    arguments = (trip.slab_experts(recv_x), trip.ids, trip.weights, handle)
    whole, _, _ = buffer.low_latency_combine(*arguments, use_logfmt=True)
    hooked, _, hook = buffer.low_latency_combine(*arguments, use_logfmt=True, return_recv_hook=True)
    hook()

    rows = (trip.plain_x.cpu().float()[:, None] * gain(trip.ids.cpu())[..., None]).bfloat16()
    options = {"sites": cluster.current().sites(rank.size), "link": block_formats.through_fp8}
    for order, out in (("by_rank", whole), ("at_home", hooked)):
        assert_same(order, out, reference.combine(rows, trip.owners, trip.weights.cpu(), order, **options))


def test_logfmt_is_an_fp8_combine(pool):
    pool.run(4, combine_with_logfmt)

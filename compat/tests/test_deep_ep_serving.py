"""The call sequences of SGLang, vLLM, TensorRT-LLM and DeepGEMM."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from trips import (
    EXPERTS,
    MAX_TOKENS,
    TIMEOUT,
    Trip,
    capture,
    check_low_latency_step,
    check_v2_step,
    low_latency_dispatch,
    low_latency_step,
    normal_trip,
    v1_buffer,
    v2_buffer,
    v2_dispatch,
    v2_experts,
    v2_step,
)

import deep_ep
from deep_ep import Buffer, Config


def routed_dispatch(buffer, trip, layout, **options):
    per_rank, per_block, per_expert, in_rank, _ = layout
    return buffer.dispatch(
        x=trip.x, handle=None, topk_idx=trip.ids, topk_weights=trip.weights, num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_block, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, **options,
    )  # fmt: skip


def sglang_prefill(buffer, trips, config):
    """Two-batch overlap: each stage is started for both batches before either is waited for."""
    streams = {"async_finish": True, "allocate_on_comm_stream": True}
    received = []
    for trip in trips:
        rows, scales = trip.x
        trip.x = rows, scales.t().contiguous().t()
        layout = buffer.get_dispatch_layout(trip.ids, EXPERTS, previous_event=Buffer.capture(), **streams)
        received.append(
            routed_dispatch(
                buffer, trip, layout, previous_event=layout[-1], expert_alignment=128, config=config, **streams
            )
        )
    combined = []
    for trip, (recv_x, _, _, _, handle, event) in zip(trips, received, strict=True):
        event.current_stream_wait()
        y = trip.rank_experts(recv_x)
        combined.append(buffer.combine(y, handle, previous_event=Buffer.capture(), config=config, **streams))
    for trip, (recv_x, ids, weights, counts, _, _), (out, _, event) in zip(trips, received, combined, strict=True):
        event.current_stream_wait()
        trip.check_compact(recv_x, ids, weights)
        assert recv_x[1].is_contiguous()
        assert counts == trip.aligned_counts(128)
        trip.check_combined(out, "by_rank", per_rank=True)


def sglang_decode(buffer, a, b):
    """Two-batch overlap: one batch's experts run between the other's send and its hook."""

    def dispatch(trip):
        return low_latency_dispatch(buffer, trip, round_scale=True, use_ue8m0=True, return_recv_hook=True)

    def combine(trip, y, handle):
        return buffer.low_latency_combine(
            x=y, topk_idx=trip.ids, topk_weights=trip.weights, handle=handle, async_finish=False, return_recv_hook=True
        )

    x_a, counts_a, handle_a, _, hook = dispatch(a)
    hook()
    x_b, counts_b, handle_b, _, hook = dispatch(b)
    y_a = a.slab_experts(x_a)
    hook()
    out_a, _, hook = combine(a, y_a, handle_a)
    y_b = b.slab_experts(x_b)
    hook()
    out_b, _, hook = combine(b, y_b, handle_b)
    hook()
    return (x_a, counts_a, out_a), (x_b, counts_b, out_b)


def sglang(rank):
    def pair(seed, tokens=None):
        return [Trip(rank, seed + half, tokens, hidden=512, fp8="ue8m0") for half in range(2)]

    config = Config(**{"num_sms": 8, "num_max_nvl_chunked_send_tokens": 12, "num_max_rdma_chunked_recv_tokens": 128})
    nvl_bytes = config.get_nvl_buffer_size_hint(512, rank.size)
    rdma_bytes = Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, 512, rank.size, EXPERTS)
    options = {"low_latency_mode": True, "num_qps_per_rank": Buffer.num_sms, "allow_mnnvl": True, "use_fabric": False}
    buffer = v1_buffer(rank, nvl_bytes, rdma_bytes, **options)
    assert (buffer.group_size, buffer.low_latency_mode) == (rank.size, True)
    captured = pair(0, 8)
    replay = capture(rank, lambda: sglang_decode(buffer, *captured))
    for seed in (10, 20):
        sglang_prefill(buffer, pair(seed), config)
        buffer.clean_low_latency_buffer(MAX_TOKENS, 512, EXPERTS)
        trips = pair(seed + 5, 8)
        for trip, target in zip(trips, captured, strict=True):
            trip.overwrite(target)
        for trip, outputs in zip(trips, replay(), strict=True):
            check_low_latency_step(trip, outputs, order="at_home")


def test_sglang(pool):
    pool.run(4, sglang)


def v2_server(rank, kind, expand_in_decode):
    """SGLang expands in decode, and vLLM in prefill. Decode has a graph for each batch size."""
    buffer = v2_buffer(rank, kind, hidden=256, num_topk=3, use_fp8_dispatch=True, sl_idx=0, allow_hybrid_mode=False)
    sms = buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=3)
    options = {"num_sms": sms, "num_qps": buffer.get_theoretical_num_qps(sms), "use_tma_aligned_col_major_sf": True}

    def decode(trip):
        outputs = v2_step(
            buffer,
            trip,
            num_max_tokens_per_rank=len(trip.ids),
            do_cpu_sync=False,
            do_expand=expand_in_decode,
            **options,
        )
        return outputs, outputs[3].psum_num_recv_tokens_per_scaleup_rank

    captured = {tokens: Trip(rank, 0, tokens, fp8="float") for tokens in (1, 16)}
    replays = {tokens: capture(rank, lambda trip=trip: decode(trip)) for tokens, trip in captured.items()}
    for seed, tokens in enumerate((16, 1, 16), 1):
        trip = Trip(rank, seed, fp8="float")
        outputs = v2_step(buffer, trip, expert_alignment=128, do_expand=not expand_in_decode, **options)
        check_v2_step(trip, outputs, hybrid=False)
        assert outputs[3].num_recv_tokens_per_expert_list == trip.aligned_counts(128)

        trip = Trip(rank, seed + 10, tokens, fp8="float")
        trip.overwrite(captured[tokens])
        outputs, captured_psum = replays[tokens]()
        check_v2_step(trip, outputs, hybrid=False)
        assert torch.equal(captured_psum.cpu(), trip.source_ends())
        assert outputs[3].num_recv_tokens_per_expert_list == []


@pytest.mark.parametrize(
    ("kind", "expand_in_decode"),
    [(deep_ep.ElasticBuffer, True), (deep_ep.EPBuffer, True), (deep_ep.ElasticBuffer, False)],
    ids=["sglang", "sglang-2.5", "vllm"],
)
def test_v2_servers(pool, kind, expand_in_decode):
    pool.run(4, v2_server, kind, expand_in_decode)


def vllm_high_throughput(rank):
    """Two micro-batches take turns from two threads, and call synchronously on a stream of vLLM's own."""
    buffer = v1_buffer(rank, num_nvl_bytes=1 << 30, num_rdma_bytes=0, num_qps_per_rank=1, explicitly_destroy=True)
    api = getattr(torch, rank.device.type)
    compute, comm = api.current_stream(), api.Stream()

    def dispatch(trip):
        ready = buffer.capture()
        with api.stream(comm):
            layout = buffer.get_dispatch_layout(topk_idx=trip.ids, num_experts=32, previous_event=ready)
            config = Buffer.get_dispatch_config(rank.size)
            return routed_dispatch(buffer, trip, layout, config=config, previous_event=ready)

    def combine(trip, recv_x, ids, weights, counts, handle, event):
        assert event.event is None
        compute.wait_stream(comm)
        y, ready = trip.rank_experts(recv_x), buffer.capture()
        with api.stream(comm):
            out, _, _ = buffer.combine(x=y, handle=handle, topk_weights=None, previous_event=ready)
        compute.wait_stream(comm)
        trip.check_compact(recv_x, ids, weights)
        assert counts == trip.aligned_counts()
        trip.check_combined(out, "by_rank", per_rank=True)

    def in_thread(thread, call, *arguments):
        def run():
            api.set_device(rank.device)
            with torch.inference_mode():
                return call(*arguments)

        return thread.submit(run).result()

    with torch.inference_mode():
        trips = [Trip(rank, seed, hidden=128, experts=32, topk=6, repeats=True) for seed in range(2)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        turns = list(zip((first, second), trips, strict=True))
        received = [in_thread(thread, dispatch, trip) for thread, trip in turns]
        for (thread, trip), outputs in zip(turns, received, strict=True):
            in_thread(thread, combine, trip, *outputs)
    buffer.destroy()
    assert buffer.runtime is None


def test_vllm_high_throughput(pool):
    pool.run(2, vllm_high_throughput)


@torch.inference_mode()
def vllm_low_latency(rank):
    hint = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MAX_TOKENS, hidden=256, num_ranks=rank.size, num_experts=32
    )
    buffer = v1_buffer(rank, 1 << 30, hint, True, allow_nvlink_for_low_latency_mode=True, enable_shrink=False)

    def new_trip(seed):
        return Trip(rank, seed, 16, experts=32, topk=6, fp8="float", repeats=True)

    def step():
        recv_x, counts, handle, _, hook = low_latency_dispatch(buffer, captured, return_recv_hook=True)
        hook()
        assert recv_x[0].is_contiguous()
        out = torch.empty_like(captured.plain_x)
        buffer.low_latency_combine(captured.slab_experts(recv_x), captured.ids, captured.weights, handle, out=out)
        return recv_x, counts, out

    captured = new_trip(0)
    replay = capture(rank, step)
    for seed in range(1, 4):
        trip = new_trip(seed)
        trip.overwrite(captured)
        check_low_latency_step(trip, replay())


def test_vllm_low_latency(pool):
    pool.run(2, vllm_low_latency)


def tensorrt_llm(rank):
    def allgather(mine):
        everyones = [None] * rank.size
        torch.distributed.all_gather_object(everyones, mine, rank.group)
        return everyones

    comm = SimpleNamespace(Get_rank=lambda: rank.rank, Get_size=lambda: rank.size, allgather=allgather)
    buffer = Buffer(None, 0, 0, comm=comm, device=rank.device, timeout=TIMEOUT)
    assert (buffer.group, buffer.rank) == (comm, rank.rank)
    normal_trip(buffer, Trip(rank, 1))
    buffer.clean_low_latency_buffer(MAX_TOKENS, 256, EXPERTS)
    trip = Trip(rank, 2)
    check_low_latency_step(trip, low_latency_step(buffer, trip))


def test_an_mpi_communicator_in_place_of_a_group(pool):
    pool.run(2, tensorrt_llm)


def deep_gemm(rank):
    buffer, trip = v2_buffer(rank, allow_multiple_reduction=False), Trip(rank, 1, hidden=1024, fp8="ue8m0")
    recv_x, ids, weights, handle, _ = v2_dispatch(
        buffer, trip, expert_alignment=224, do_expand=True, do_cpu_sync=False, do_handle_copy=False,
        use_tma_aligned_col_major_sf=True,
    )  # fmt: skip
    assert recv_x[1].stride() == (1, len(weights))
    assert handle.psum_num_recv_tokens_per_expert.is_contiguous()
    out, returned, _ = buffer.combine(v2_experts(trip, recv_x, handle), handle=handle)
    check_v2_step(trip, (recv_x, ids, weights, handle, out, returned), multiple_reduction=False)


def test_deep_gemm(pool):
    pool.run(4, deep_gemm)

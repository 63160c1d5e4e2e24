"""Graphs, streams and mixed modes. On the CPU a replay is another call."""

import pytest
import torch
import torch.distributed as dist
from trips import (
    MAX_TOKENS,
    Trip,
    capture,
    check_low_latency_step,
    check_v2_step,
    low_latency_dispatch,
    low_latency_step,
    normal_dispatch,
    normal_trip,
    v1_buffer,
    v2_buffer,
    v2_dispatch,
    v2_experts,
)

GUARD = 0x5A


def mixed_modes(rank):
    buffer, captured = v1_buffer(rank), Trip(rank, 0, 16, fp8="float")
    replay = capture(rank, lambda: low_latency_step(buffer, captured))
    for seed in range(1, 11):
        normal_trip(buffer, Trip(rank, seed, 512))
        trip = Trip(rank, 100 + seed, 16, fp8="float")
        trip.overwrite(captured)
        check_low_latency_step(trip, replay())


def test_eager_normal_trips_alternate_with_a_low_latency_graph(pool):
    pool.run(2, mixed_modes)


def two_micro_batches(rank):
    buffer = v1_buffer(rank)
    a, b, c = (Trip(rank, seed) for seed in range(3))

    def send_combine(trip, received):
        y = trip.slab_experts(received[0])
        return buffer.low_latency_combine(y, trip.ids, trip.weights, received[2], return_recv_hook=True)

    def finish(trip, received, combined):
        combined[2]()
        check_low_latency_step(trip, (*received[:2], combined[0]), order="at_home")

    from_a, from_b = (low_latency_dispatch(buffer, trip, return_recv_hook=True) for trip in (a, b))
    with pytest.raises(RuntimeError, match="receive"):
        low_latency_dispatch(buffer, c, return_recv_hook=True)
    from_a[4]()
    from_b[4]()
    to_a, to_b = send_combine(a, from_a), send_combine(b, from_b)
    finish(a, from_a, to_a)
    from_c = low_latency_dispatch(buffer, c, return_recv_hook=True)
    finish(b, from_b, to_b)
    from_c[4]()
    finish(c, from_c, send_combine(c, from_c))


def test_two_calls_may_be_in_flight_and_a_third_is_an_error(pool):
    pool.run(2, two_micro_batches)


def first_use_under_capture(rank, mode):
    """The calls are asynchronous, so the communication stream joins the capture too."""
    buffer, captured = (v2_buffer if mode == "expanded" else v1_buffer)(rank), Trip(rank, 0, 16)

    def waited(results):
        results[-1].current_stream_wait()
        return results[:-1]

    def normal():
        worst = rank.size * MAX_TOKENS
        x, ids, weights, _, handle = waited(
            normal_dispatch(buffer, captured, num_worst_tokens=worst, async_finish=True)
        )
        return x, ids, weights, waited(buffer.combine(captured.rank_experts(x), handle, async_finish=True))[0]

    def check_normal(trip, outputs):
        trip.check_compact(*outputs[:3])
        trip.check_combined(outputs[3], "by_rank", per_rank=True)

    def low_latency():
        x, counts, handle = waited(low_latency_dispatch(buffer, captured, async_finish=True)[:4])
        y = captured.slab_experts(x)
        results = buffer.low_latency_combine(y, captured.ids, captured.weights, handle, async_finish=True)
        return x, counts, *waited(results[:2])

    def expanded():
        aside = {"async_with_compute_stream": True}
        x, ids, weights, handle = waited(v2_dispatch(buffer, captured, do_expand=True, do_cpu_sync=False, **aside))
        y = v2_experts(captured, x, handle)
        return x, ids, weights, handle, *waited(buffer.combine(y, handle, weights, **aside))

    step, check = {
        "normal": (normal, check_normal),
        "low-latency": (low_latency, lambda trip, outputs: check_low_latency_step(trip, outputs, order="at_home")),
        "expanded": (expanded, check_v2_step),
    }[mode]
    replay = capture(rank, step)
    for seed in range(1, 4):
        trip = Trip(rank, seed, 16)
        trip.overwrite(captured)
        check(trip, replay())


@pytest.mark.parametrize("mode", ["normal", "low-latency", "expanded"])
def test_first_use_under_capture(pool, mode):
    pool.run(2, first_use_under_capture, mode)


def creation_under_capture(rank):
    def step():
        for create in (v1_buffer, v2_buffer):
            with pytest.raises(RuntimeError, match="capture"):
                create(rank)
        return torch.ones(1, device=rank.device)

    assert capture(rank, step)().item() == 1


def test_creation_under_capture_names_the_cause(gpu_pool):
    gpu_pool.run(2, creation_under_capture)


def side_stream(rank, fp8):
    buffer, api = v1_buffer(rank), getattr(torch, rank.device.type)
    captured, *trips = (Trip(rank, seed, 16, hidden=2048, fp8=fp8) for seed in range(4))
    eager = [low_latency_step(buffer, trip)[2] for trip in trips]
    side = api.Stream()

    def guard(shape):
        return torch.full(shape, GUARD, dtype=torch.bfloat16, device=rank.device)

    def step():
        main = api.current_stream()
        side.wait_stream(main)
        with api.stream(side):
            for size in (1 << 8, 1 << 14, 1 << 20):
                torch.full((size,), torch.nan, device=rank.device)
        # The allocator puts the small and the large guards beside dispatch's outputs.
        guards = [guard((64,)), guard((1 << 20,))]
        framed = guard((18, 2048))
        outputs = low_latency_step(buffer, captured, out=framed[1:-1])
        guards += [guard((64,)), guard((1 << 20,)), framed[0], framed[-1]]
        main.wait_stream(side)
        return outputs, torch.cat(guards).ne(GUARD).any()

    replay = capture(rank, step)
    wrong = torch.zeros((), dtype=torch.int64, device=rank.device)
    for turn in range(1000 if rank.device.type == "cuda" else 4):
        trips[turn % 3].overwrite(captured)
        outputs, damaged = replay()
        wrong += damaged | outputs[2].ne(eager[turn % 3]).any()
    assert wrong.item() == 0
    check_low_latency_step(trips[0], outputs)


@pytest.mark.parametrize("fp8", [None, "float"])
def test_side_stream_inside_a_graph(pool, fp8):
    pool.run(2, side_stream, fp8)


def slow_producers(rank):
    """Each input is written late, on a stream that only an event connects to the call."""
    buffer, other = v2_buffer(rank), torch.cuda.Stream()

    def late_copy(source):
        copy = torch.zeros_like(source)
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(10_000_000)
            return copy.copy_(source), buffer.capture()

    for seed, aside in enumerate((False, True)):
        trip = Trip(rank, seed)
        trip.x, ready = late_copy(trip.plain_x)
        x, _, _, handle, event = v2_dispatch(buffer, trip, previous_event=ready, async_with_compute_stream=aside)
        with event:
            bias, ready = late_copy(trip.plain_x)
        y = trip.rank_experts(x)
        out, _, event = buffer.combine(
            y, handle, bias=bias, previous_event_before_epilogue=ready, async_with_compute_stream=aside
        )
        with event:
            del y
            torch.full_like(x, torch.nan)  # Would take the memory of `y` if nothing kept it.
        trip.check_combined(out, "by_column", per_rank=True, bias=[trip.plain_x])


def test_calls_wait_for_their_events_and_keep_their_inputs(gpu_pool):
    gpu_pool.run(2, slow_producers)


def early_dependent_launch(rank):
    from early_consumer import copy_last_row_first

    buffer, tokens = v2_buffer(rank), MAX_TOKENS

    def new_trip(seed, hidden):
        trip = Trip(rank, seed, tokens, hidden)
        trip.ids.copy_(torch.tensor([0, -1, trip.experts - 1]))  # Every row of the static output is then used.
        return trip

    def step(trip):
        return copy_last_row_first(v2_dispatch(buffer, trip, do_cpu_sync=False)[0])

    for hidden in (128, 7168):
        captured = new_trip(0, hidden)
        copy_last_row_first(captured.x.repeat(rank.size, 1))  # Compiles while no peer is waiting.
        dist.barrier(rank.group)
        replay = capture(rank, lambda trip=captured: step(trip))
        for seed in range(1, 21):
            trip = new_trip(seed, hidden)
            trip.overwrite(captured)
            seen = replay() if seed % 2 else step(trip)
            assert torch.equal(seen.cpu(), torch.cat(trip.all_x))


def test_a_consumer_launched_early_sees_finished_rows(gpu_pool):
    pytest.importorskip("triton", reason="the consumer kernel is written in Triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic dependent launch needs compute capability 9.0")
    gpu_pool.run(2, early_dependent_launch)

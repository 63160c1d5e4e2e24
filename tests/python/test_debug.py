"""Debug mode raises no false alarm, and changes no result."""

import functools
import random
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import expertway
from support import cluster
from support.compare import assert_same, bits
from support.debugging import debug_exchange
from support.graphs import capture
from support.pool import DEADLINE, SMALLEST_WINDOW, new_exchange
from support.random_trip import random_trip
from support.trial import Trial, run_trips, verify_all
from support.trip import ROW_TYPES, SCALE_FORMATS, SUMS, Trip
from support.turns import in_turn

STATIC = Trip(max_tokens=16, guarded=False)


def run_random_trips(rank, count):
    generator = random.Random(repr((rank.size, cluster.current())))
    with debug_exchange(rank, window_bytes=SMALLEST_WINDOW[rank.device.type]) as exchange:
        for seed in range(count):
            tokens = tuple(generator.choice([0, 1, 5, 40, 150]) for _ in range(rank.size))
            hidden, experts = generator.choice([1, 7, 64, 129, 384]), generator.randint(1, 40)
            trip = random_trip(generator, tokens, hidden, experts, generator.randint(1, min(experts, 8)), seed)
            (trial,) = run_trips(rank, trip, exchange=exchange)
            trial.run(exchange, trial.batch.routing)
            verify_all(exchange, trial)
    return seed + 1


def test_random_trips_and_their_replays(pool):
    count = 40 if pool.cluster == cluster.ONE_NODE else 5
    assert pool.run(3, run_random_trips, count) == [count] * 3


def random_bits(generator, shape, dtype):
    """With many NaN and infinities, and rows of nothing else."""
    x = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), generator=generator, dtype=torch.uint8).view(
        dtype
    )
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0], dtype=dtype)
    for row, value in enumerate(special):
        x[row], x[5 + row, ::50] = value, value
    return x


def move_any_bits(rank):
    generator, trips = torch.Generator().manual_seed(rank.rank), 0
    with debug_exchange(rank, experts=4) as exchange:
        for dtype, scale_format, order in zip(ROW_TYPES * 3, sorted(SCALE_FORMATS * 3), SUMS * 3, strict=True):
            x = random_bits(generator, (64, 700), dtype).to(rank.device)
            weights = random_bits(generator, (64, 3), torch.float32).to(rank.device)
            ids = torch.randint(-1, 4, (64, 3), generator=generator).to(rank.device)
            batch = exchange.dispatch(x, ids, weights)
            exchange.dispatch(x, batch, quantize=" FP8", scale_format=scale_format.upper())
            exchange.combine(batch.x, batch, sum=order, bias=x, values=batch.weights, out_values=weights)
            trips += 1
    return trips


def test_nan_and_infinities_are_data_like_any_other(pool):
    assert pool.run(3, move_any_bits) == [9] * 3


def replay_other_types(rank):
    with debug_exchange(rank) as exchange:
        (trial,) = run_trips(rank, STATIC, exchange=exchange)
        for dtype in (torch.bool, torch.int8, torch.float8_e5m2, torch.int64, torch.float64):
            x = (torch.arange(16 * 5).view(16, 5) % 3).to(dtype)
            rows = exchange.dispatch(x.to(rank.device), trial.batch).x
            assert_same(f"rows of {dtype}", rows, bits(x)[trial.placed.token % 16].view(dtype), trial.placed.row)


def test_rows_of_any_type(node_pool):
    node_pool.run(2, replay_other_types)


def keep_two_in_flight(rank, trip):
    """On an exchange of a fixed shape, which leaves no room for any other call."""
    trials = [Trial(rank, replace(trip, seed=seed)) for seed in range(3)]
    with debug_exchange(rank, hidden=trip.hidden, topk=trip.topk, experts=trip.experts) as exchange:
        in_flight = []
        for send in (Trial.send_dispatch, Trial.send_combine):
            for trial in trials:
                if len(in_flight) == 2:
                    with pytest.raises(expertway.InvalidArgumentError, match="in flight"):
                        trial.dispatch(exchange)
                    in_flight.pop(0)()
                in_flight.append(send(trial, exchange))
        for receive in [*reversed(in_flight), *in_flight]:
            receive()
        verify_all(exchange, *trials)


@pytest.mark.parametrize("max_tokens", [None, 16], ids=["exact", "static"])
def test_two_calls_may_always_be_in_flight(pool, max_tokens):
    pool.run(3, keep_two_in_flight, replace(STATIC, max_tokens=max_tokens))


def take_turns(rank):
    trial = Trial(rank, STATIC)
    with debug_exchange(rank) as exchange:
        for send, name in ((trial.send_dispatch, "x"), (trial.send_combine, "y")):
            receive = in_turn(rank, send, exchange)
            trial.inputs[name].zero_()
            in_turn(rank, receive)
        verify_all(exchange, trial)


def test_halves_still_wait_for_no_peer_and_free_their_input(node_pool):
    node_pool.run(2, take_turns)


def add_to_the_bias(rank):
    x, ids = torch.full((4, 8), 2.0, device=rank.device), torch.arange(2, device=rank.device).repeat(4, 1)
    with debug_exchange(rank, experts=2) as exchange:
        batch = exchange.dispatch(x.clone().requires_grad_(), ids, layout="compact")
        out = torch.ones_like(x)
        exchange.combine(batch.x, batch, bias=out, out=out, add_values=True)
        with torch.inference_mode():
            pending = exchange.send_combine(batch.x, batch, bias=[None, out], out=out)
        out *= 10
    return pending.receive().unique().tolist()


def test_a_bias_may_be_the_output_and_be_written_until_the_receive_half(node_pool):
    assert node_pool.run(2, add_to_the_bias) == [[54.0]] * 2


def count_traffic(rank):
    results = []
    for create in (debug_exchange, new_exchange):
        load = torch.zeros(12, dtype=torch.int32, device=rank.device)
        with create(rank, count_traffic=True) as exchange:
            run_trips(rank, replace(STATIC, extra={"expert_load": load}), exchange=exchange)
            results.append((exchange.traffic(), load.tolist()))
    return results


def test_checks_are_not_counted_as_traffic_or_load(node_pool):
    for checked, plain in node_pool.run(2, count_traffic):
        assert checked == plain


def refuse_on_one_rank(rank):
    trial = Trial(rank, STATIC)
    with debug_exchange(rank) as exchange:
        trial.dispatch(exchange)
        if rank.rank == 0:
            with pytest.raises(expertway.InvalidArgumentError, match="x is a"):
                exchange.dispatch([1.0], trial.batch)
            with pytest.raises(expertway.InvalidArgumentError, match="bias is a"):
                exchange.send_combine(trial.inputs["y"], trial.batch, bias=3)
            with pytest.raises(TypeError, match="biass"):
                exchange.combine(trial.inputs["y"], trial.batch, biass=None)
        trial.combine(exchange)
        verify_all(exchange, trial)


def test_a_refused_call_leaves_the_ranks_in_step(node_pool):
    node_pool.run(2, refuse_on_one_rank)


def overflow_on_one_rank(rank):
    """The timeout is longer than the test may take, so rank 0 must not wait for rank 1 in a checking call."""
    x, ids = torch.ones(3, 8, device=rank.device), torch.ones(3, 1, dtype=torch.int64, device=rank.device)
    with debug_exchange(rank, timeout=10 * DEADLINE) as exchange:
        time.sleep(0.1 * (rank.rank == 0))  # It then has all that it needs, and finishes before rank 1 fails.
        for call in (functools.partial(exchange.dispatch, x, ids, experts=2, capacity=5), exchange.check):
            with pytest.raises(expertway.CapacityError, match=r"^dispatch failed on rank 1.*capacity is 5"):
                call()
        dist.barrier(rank.group)


def test_a_failure_reaches_every_rank_as_itself(pool):
    pool.run(2, overflow_on_one_rank)


def refuse_capture(rank):
    trial = Trial(rank, STATIC)
    with debug_exchange(rank) as exchange:
        receive = trial.send_dispatch(exchange)

        def work():
            for call in (functools.partial(trial.dispatch, exchange), receive):
                with pytest.raises(expertway.InvalidArgumentError, match=r"debug mode.*capture"):
                    call()
            exchange.check()
            torch.zeros(1, device=rank.device)  # An empty graph draws a warning.

        capture(work)
        receive()
        trial.combine(exchange)
        verify_all(exchange, trial)


def test_capture_is_refused(gpu_pool):
    gpu_pool.run(2, refuse_capture)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((on, True) for on in ("1", " True ", "ON", '"yes"\r', "y")),
        *((off, False) for off in ("0", "No", "off;", " ")),
    ],
)
def test_the_variable_is_read_as_people_type_it(monkeypatch, text, expected):
    monkeypatch.setenv("EXPERTWAY_DEBUG", text)
    assert [
        expertway.Exchange(device="cpu", window_bytes=1 << 18, debug=debug).debug for debug in (None, True, False)
    ] == [expected, True, False]


def choose(rank, text, debug, error, match):
    """Only rank 1 has the setting."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXPERTWAY_DEBUG", text if rank.rank else "")
        with pytest.raises(error, match=match):
            new_exchange(rank, debug=debug if rank.rank else None)


@pytest.mark.parametrize(
    ("text", "debug", "error", "match"),
    [
        ("on", None, expertway.MismatchError, "disagree about debug.*rank 0 has it off, and rank 1 has it on"),
        ("", True, expertway.MismatchError, "disagree about debug"),
        ("verbose", None, expertway.InvalidArgumentError, "rank 1: EXPERTWAY_DEBUG is 'verbose'"),
        ("", 2, expertway.InvalidArgumentError, "rank 1: debug is 2"),
    ],
)
def test_a_bad_setting_on_one_rank_is_refused_on_all(cpu_pool, text, debug, error, match):
    cpu_pool.run(2, choose, text, debug, error, match)

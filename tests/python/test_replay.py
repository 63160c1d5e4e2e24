"""A batch owns its routing: it can be replayed, outlive later calls and move to another exchange."""

from dataclasses import replace

import pytest
import torch

import expertway
from support.compare import assert_same, bits
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.trial import Trial, run_trips, verify_all
from support.trip import LAYOUTS, Trip


def replay(rank, trip):
    exchange = shared_exchange(rank)
    forward = Trial(rank, trip)
    forward.run(exchange)
    run_trips(rank, Trip(seed=9))
    others = [
        replace(trip, seed=1, hidden=72, dtype=torch.float32, weights=None, values="owner"),
        replace(trip, seed=2, fp8="ue8m0", zero="unused", split=True, guarded=False),
    ]
    backward = [Trial(rank, each) for each in others]
    backward[0].run(exchange, replayed=forward.batch)
    backward[1].run(exchange, replayed=forward.batch.routing)
    forward.combine(exchange)
    verify_all(exchange, forward, *backward)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("max_tokens", [None, 30], ids=["exact", "static"])
def test_new_rows_land_in_the_same_positions(pool, layout, max_tokens):
    alignment = 1 if layout == "compact" else 4
    trip = Trip(
        (30, 0, 11), routing="sparse", routing_seed=0, layout=layout, alignment=alignment, max_tokens=max_tokens
    )
    pool.run(3, replay, trip)


def send_other_types(rank):
    exchange = shared_exchange(rank)
    (trial,) = run_trips(rank, Trip())
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float64, torch.float8_e5m2):
        generator = torch.Generator().manual_seed(dtype.itemsize)
        shape = (len(trial.data.x), 5 * dtype.itemsize)
        everyones = torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(dtype)
        batch = exchange.dispatch(everyones[trial.mine].to(rank.device), trial.batch)
        assert_same(f"{dtype} rows", batch.x, bits(everyones)[trial.placed.token].view(dtype), trial.placed.row)


def test_rows_of_any_type_travel_unchanged(pool):
    pool.run(2, send_other_types)


def change_the_ids(rank):
    exchange = shared_exchange(rank)
    trial = Trial(rank, Trip(weights=None))
    trial.dispatch(exchange)
    trial.inputs["ids"].copy_(torch.full(trial.inputs["ids"].shape, 10**6))
    trial.out = exchange.combine(trial.inputs["y"], trial.batch.routing, **trial.combine_options())
    verify_all(exchange, trial)


def test_combine_needs_only_the_routing(pool):
    pool.run(2, change_the_ids)


def move_to_a_newer_exchange(rank):
    trips = [Trip(tokens=(90, 7, 41), layout=layout, routing_seed=0) for layout in LAYOUTS]
    trials = [Trial(rank, trip) for trip in trips]
    with new_exchange(rank, sms=2) as older:
        for trial in trials:
            trial.dispatch(older)
    replays = [Trial(rank, replace(trip, seed=1)) for trip in trips]
    with new_exchange(rank, sms=3, window_bytes=SMALLEST_WINDOW[rank.device.type]) as newer:
        for trial, again in zip(trials, replays, strict=True):
            trial.combine(newer)
            again.run(newer, replayed=trial.batch)
        verify_all(newer, *trials, *replays)


def test_a_batch_moves_to_a_newer_exchange_with_another_budget(pool):
    pool.run(3, move_to_a_newer_exchange)


def mix_up_exchanges(rank, call):
    """Both batches come from the first call of their exchange, and have the same shapes."""
    with new_exchange(rank) as one, new_exchange(rank) as other:
        trials = [Trial(rank, Trip(seed=seed, max_tokens=16)) for seed in (1, 2)]
        for trial, exchange in zip(trials, (one, other), strict=True):
            trial.dispatch(exchange)
            exchange.synchronize()
        trial = trials[rank.rank]
        with pytest.raises(expertway.MismatchError, match="come from different exchanges"):  # noqa: PT012
            trial.combine(one) if call == "combine" else trial.dispatch(one, trial.batch)
            one.synchronize()


@pytest.mark.parametrize("call", ["combine", "replay"])
def test_batches_of_different_exchanges_are_not_taken_for_one(pool, call):
    pool.run(2, mix_up_exchanges, call)

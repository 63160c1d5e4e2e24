"""Results must not depend on timing, on the budget or on what else is in flight."""

import random
import time
from dataclasses import replace

import pytest
import torch

import expertway
from support.compare import assert_same
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.trial import Trial, check_trips, run_trips, verify_all
from support.trip import LAYOUTS, SUMS, Trip
from support.turns import in_turn


def dawdle(generator, chance):
    if generator.random() < chance:
        time.sleep(generator.random() * 0.003)


def arrive_late(rank, max_tokens):
    exchange = shared_exchange(rank)
    trial = Trial(rank, Trip(max_tokens=max_tokens))
    for late_rank, call in enumerate((trial.dispatch, trial.combine)):
        if rank.rank == late_rank:
            time.sleep(0.15)
        call(exchange)
    verify_all(exchange, trial)


@pytest.mark.parametrize("max_tokens", [None, 16], ids=["exact", "static"])
def test_a_late_peer_is_waited_for(pool, max_tokens):
    pool.run(2, arrive_late, max_tokens)


def race(rank, trips):
    """Rows carry the trip's number, and nothing waits for the device until the end."""
    exchange = shared_exchange(rank, window_bytes=SMALLEST_WINDOW[rank.device.type])
    generator = torch.Generator().manual_seed(rank.rank)
    x = torch.randint(1000, (trips, 9, 64), generator=generator) + 1000.0 * torch.arange(trips)[:, None, None]
    ids = torch.randint(-1, 8, (trips, 9, 3), generator=generator)
    inputs, out = (x.to(rank.device), ids.to(rank.device)), torch.zeros_like(x).to(rank.device)
    delays = random.Random(rank.rank)
    chance = 0.05 if rank.rank == rank.size - 1 else 0
    for rows, choices, result in zip(*inputs, out, strict=True):
        dawdle(delays, chance)
        batch = exchange.dispatch(rows, choices, experts=8, max_tokens=9)
        dawdle(delays, chance)
        exchange.combine(batch.x, batch, out=result)
    exchange.synchronize()
    assert_same("[trip, token, channel] ", out, x * (ids >= 0).sum(2, keepdim=True))


@pytest.mark.parametrize("ranks", [2, 4])
def test_fast_ranks_do_not_overrun_a_slow_one(pool, ranks):
    pool.run(ranks, race, 1000)


def repeat(rank):
    exchange = shared_exchange(rank)
    (trial,) = run_trips(rank, Trip(tokens=512, hidden=64, dtype=torch.float32, guarded=False))
    results = [(trial.batch.x, trial.out)]
    delays = random.Random(rank.rank)
    for _ in range(20):
        for call in (trial.dispatch, trial.combine):
            dawdle(delays, 0.5)
            call(exchange)
        results.append((trial.batch.x, trial.out))
    exchange.synchronize()
    for index, (rows, out) in enumerate(results):
        assert_same(f"rows of run {index} ", rows, results[0][0])
        assert_same(f"sums of run {index} ", out, results[0][1])


def test_repeated_runs_give_identical_bits(pool):
    pool.run(4, repeat)


def use_every_budget(rank):
    most = 32 if rank.device.type == "cuda" else 4
    trial = Trial(rank, Trip(tokens=(70, 3, 33, 64), hidden=136, dtype=torch.float32, guarded=False))
    with new_exchange(rank, sms=most) as exchange:
        trial.run(exchange)
        verify_all(exchange, trial)
        results = {most: (trial.batch.x, trial.out)}
        for sms in range(1, exchange.sms):
            trial.trip = replace(trial.trip, sms=sms)
            trial.run(exchange)
            results[sms] = (trial.batch.x, trial.out)
        exchange.synchronize()
    for sms, (rows, out) in results.items():
        assert_same(f"rows with {sms} SMs ", rows, results[most][0])
        assert_same(f"sums with {sms} SMs ", out, results[most][1])


def test_every_budget_gives_identical_bits(pool):
    pool.run(4, use_every_budget)


@pytest.mark.parametrize("factor", [4, 2, 1])
def test_a_large_batch_streams_through_a_small_window(pool, factor):
    trip = Trip(tokens=(4096, 1000, 0, 2500), hidden=256, topk=3, guarded=False)
    variants = [
        {"routing": "skewed", "fp8": "float", "weights": "late"},
        {"routing": "sparse", "layout": "compact", "split": True, "max_tokens": 4096},
        {"sum": "at_home", "split": True},
    ]
    trips = (replace(trip, seed=factor * 10 + index, **each) for index, each in enumerate(variants))
    pool.run(4, check_trips, *trips, window_bytes=factor * SMALLEST_WINDOW[pool.device_type])


def overlap(rank, trip, config):
    exchange = shared_exchange(rank, **config)
    a, b, c, d = trials = [Trial(rank, replace(trip, seed=seed)) for seed in range(4)]
    receive_a, receive_b = a.send_dispatch(exchange), b.send_dispatch(exchange)
    receive_a()
    receive_b()
    receive_a, receive_b = a.send_combine(exchange), b.send_combine(exchange)
    receive_a()
    # From here two calls are always in flight, one of each kind.
    receive_c = c.send_dispatch(exchange)
    receive_b()
    receive_c()
    receive_c, receive_d = c.send_combine(exchange), d.send_dispatch(exchange)
    receive_d()
    receive_c()
    d.combine(exchange)
    verify_all(exchange, *trials)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("max_tokens", [None, 16], ids=["exact", "static"])
def test_two_micro_batches(pool, layout, max_tokens):
    pool.run(3, overlap, Trip(layout=layout, max_tokens=max_tokens), {})


def test_two_micro_batches_that_exceed_the_window(pool):
    trip = Trip(tokens=(1200, 40), hidden=512, topk=2, weights="late", max_tokens=1200, guarded=False)
    pool.run(2, overlap, trip, {"window_bytes": SMALLEST_WINDOW[pool.device_type]})


def send_alone(rank):
    """Each rank's send half has run to its end before the next rank begins its own."""
    trip = Trip(tokens=64, hidden=2048, max_tokens=64)
    window_bytes = expertway.window_bytes_for(rank.size, 64, trip.hidden * 2, trip.topk)
    with new_exchange(rank, window_bytes=window_bytes) as exchange:
        for seed, order in enumerate(SUMS):
            trial = Trial(rank, replace(trip, sum=order, seed=seed))
            arguments, options = trial.dispatch_arguments()
            pending = in_turn(rank, exchange.send_dispatch, *arguments, **options)
            trial.batch = receive_without(trial.inputs["x"], pending, exchange)
            pending = in_turn(rank, exchange.send_combine, trial.inputs["y"], trial.batch, **trial.combine_options())
            trial.out = receive_without(trial.inputs["y"], pending, exchange)
            verify_all(exchange, trial)


def receive_without(rows, pending, exchange):
    assert not pending.reads_input, "the batch should fit a window of the size that window_bytes_for gave"
    rows.copy_(torch.zeros(rows.shape, dtype=rows.dtype))
    pending.receive()
    exchange.synchronize()
    return pending.receive()


def test_a_send_half_waits_for_no_peer_and_frees_its_input(pool):
    pool.run(2, send_alone)


def meet_at_a_barrier(rank):
    exchange = shared_exchange(rank)
    if rank.rank == 1:
        time.sleep(0.1)
    arrived = time.monotonic()
    exchange.barrier()
    exchange.synchronize()
    return arrived, time.monotonic()


def test_no_rank_leaves_a_barrier_before_all_arrive(pool):
    arrived, left = zip(*pool.run(3, meet_at_a_barrier), strict=True)
    assert min(left) >= max(arrived)


def fill_the_bias_late(rank, made_in, received_in):
    exchange, x = shared_exchange(rank), torch.ones(2, 4, device=rank.device)
    batch = exchange.dispatch(x, torch.zeros(2, 1, dtype=torch.int64, device=rank.device), experts=1)
    biases = [torch.zeros_like(x), torch.zeros_like(x.T.contiguous()).T]
    with torch.inference_mode(made_in):
        pending = exchange.send_combine(batch.x, batch, bias=biases)
    biases[0] += 2
    biases[1] += 4
    with torch.inference_mode(received_in):
        assert torch.equal(pending.receive(), 7 * x)


@pytest.mark.parametrize(("made_in", "received_in"), [(False, False), (True, False), (False, True)])
def test_the_receive_half_reads_a_bias_of_any_strides(node_pool, made_in, received_in):
    node_pool.run(1, fill_the_bias_late, made_in, received_in)

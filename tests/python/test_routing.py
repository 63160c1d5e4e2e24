"""Idle ranks, unused and repeated ids, and rows left over."""

from dataclasses import replace

import pytest
import torch

import expertway
from support.compare import assert_same
from support.pool import shared_exchange
from support.trial import Trial, check_trips, run_trips, verify_all
from support.trip import LAYOUTS, Data, Trip

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
exact_and_static = pytest.mark.parametrize("max_tokens", [None, 16], ids=["exact", "static"])


@every_layout
@exact_and_static
def test_one_idle_rank_then_all_then_none(pool, layout, max_tokens):
    # Without guards, the empty tensors have null pointers.
    trip = Trip(layout=layout, max_tokens=max_tokens, guarded=False, biases=1)
    sizes = enumerate([(0, 16), (0, 0), (16, 16), (3, 0)])
    pool.run(2, check_trips, *(replace(trip, tokens=tokens, seed=seed) for seed, tokens in sizes))


def unused_slots(rank, **options):
    ids = [[0, 5], [-1, 5], [-1, -1], [-1, -1]]
    (trial,) = run_trips(rank, Trip(tokens=4, experts=8, topk=2, routing=ids, **options))
    assert_same("the last two tokens", trial.out[2:], torch.zeros(2, trial.trip.hidden, dtype=torch.bfloat16))
    return trial.batch.counts.tolist()


@every_layout
@exact_and_static
def test_unused_slots_are_neither_sent_nor_counted(pool, layout, max_tokens):
    assert pool.run(2, unused_slots, layout=layout, max_tokens=max_tokens) == [[2, 0, 0, 0], [0, 4, 0, 0]]


def repeated_expert(rank, dtype):
    exchange = shared_exchange(rank)
    inputs = torch.full((1, 8), 8.0 + rank.rank), torch.tensor([[3, 3]]), torch.tensor([[0.25, 0.75]], dtype=dtype)
    batch = exchange.dispatch(*(each.to(rank.device) for each in inputs), experts=8)
    return batch.weights.tolist(), exchange.combine(batch.x, batch)[0, 0].item()


@pytest.mark.parametrize("weight_type", [torch.float32, torch.bfloat16], ids=str)
def test_both_slots_of_a_repeated_expert_count(pool, weight_type):
    assert pool.run(2, repeated_expert, weight_type) == [([0.25, 0.75, 0.25, 0.75], 8.0), ([], 9.0)]


@every_layout
@pytest.mark.parametrize("zero", ["none", "unused"])
def test_leftover_rows(pool, layout, zero):
    full = Trip(tokens=64, max_tokens=64, layout=layout, zero=zero, fp8="float")
    pool.run(2, check_trips, full, replace(full, tokens=1, seed=1))


@pytest.mark.parametrize("tokens", [255, 256, 2304, 70_000])
def test_hot_experts(pool, tokens):
    trip = Trip(tokens, hidden=8, experts=8, topk=2, routing="hot", layout="slabs", max_tokens=tokens)
    pool.run(2, check_trips, trip)


def test_exact_sizes_serve_more_than_max_tokens(pool):
    pool.run(2, check_trips, Trip(tokens=(129, 16)), max_tokens=128)


def fill_the_capacity(rank):
    trip = Trip(tokens=5, experts=4, topk=2, routing="hot")
    run_trips(rank, *(replace(trip, layout=layout, capacity=20 if layout == "grouped" else 10) for layout in LAYOUTS))


def test_a_capacity_can_be_filled_exactly(pool):
    pool.run(2, fill_the_capacity)


def accumulate_load(rank):
    exchange = shared_exchange(rank)
    load = torch.full((8,), 100, dtype=torch.int32).to(rank.device)
    trips = (Trip(layout=layout, seed=seed, extra={"expert_load": load}) for seed, layout in enumerate(LAYOUTS))
    trials = run_trips(rank, *trips, exchange=exchange)
    assert_same("expert_load", load, 100 + sum(trial.placed.counts for trial in trials).int())


def test_expert_load_accumulates(pool):
    pool.run(3, accumulate_load)


def trace_routes(rank, layout):
    exchange = shared_exchange(rank)
    trial = Trial(rank, Trip(tokens=(9, 0, 20), routing="repeated", layout=layout))
    trial.run(exchange)
    verify_all(exchange, trial)
    placed, routes = trial.placed, expertway.routes(trial.batch)
    tokens, index = placed.token.unique(return_inverse=True)
    rows = torch.full((len(tokens), trial.trip.topk), -1)
    rows[index, placed.column] = placed.row
    assert_same("source", routes.source, torch.where(tokens < 9, 0, 2))
    assert_same("token", routes.token, torch.where(tokens < 9, tokens, tokens - 9))
    assert_same("rows", routes.rows, rows)
    assert_same("sent_ids", expertway.sent_ids(trial.batch.routing).long(), trial.data.ids[trial.mine])
    ends = torch.searchsorted(tokens, torch.tensor([9, 9, 29]))
    assert_same("source_ends", expertway.source_ends(trial.batch.routing), ends.int())


@every_layout
def test_routes_say_where_rows_came_from(pool, layout):
    pool.run(3, trace_routes, layout)


def count_routes(rank, tokens):
    data = Data(Trip(tokens=tokens, experts=50, routing="repeated", seed=rank.rank), rank.size)
    ids, owner = data.ids[:tokens], data.owner[:tokens]
    counts = shared_exchange(rank).count_routes(ids.to(rank.device), experts=50)
    in_rank = (owner[:, :, None] == torch.arange(rank.size)).any(1)
    assert_same("token_in_rank", counts.token_in_rank, in_rank)
    assert_same("tokens_per_rank", counts.tokens_per_rank, in_rank.sum(0).int())
    assert_same("choices_per_expert", counts.choices_per_expert, ids[ids >= 0].bincount(minlength=50).int())


@pytest.mark.parametrize("tokens", [0, 5, 3000])
def test_count_routes(pool, tokens):
    pool.run(3, count_routes, tokens)

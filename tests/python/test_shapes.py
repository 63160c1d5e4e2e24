"""Sizes that fixed-shape kernels refuse or get wrong."""

from dataclasses import replace

import pytest
import torch

from support.pool import shared_exchange
from support.trial import check_trips
from support.trip import LAYOUTS, ROW_TYPES, SCALE_FORMATS, SUMS, Trip


def in_every_layout(trip):
    return [replace(trip, layout=layout, seed=seed) for seed, layout in enumerate(LAYOUTS)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("max_tokens", [None, 16], ids=["exact", "static"])
def test_every_layout(pool, ranks, max_tokens):
    pool.run(ranks, check_trips, *in_every_layout(Trip(hidden=2048, max_tokens=max_tokens, guarded=False)))


@pytest.mark.parametrize("ranks", [4, 8])
def test_a_production_shape(pool, ranks):
    trip = Trip(tokens=33, hidden=7168, experts=256, topk=8, fp8="float", column_major_scales=True, guarded=False)
    pool.run(ranks, check_trips, trip, replace(trip, seed=1, layout="compact", cast_by_caller=True, max_tokens=33))


@pytest.mark.parametrize(
    ("experts", "topk", "hidden"), [(896, 16, 3584), (896, 12, 512), (64, 32, 64), (64, 33, 64), (8192, 128, 32)]
)
def test_large_topk(pool, experts, topk, hidden):
    trip = Trip(tokens=7, hidden=hidden, experts=experts, topk=topk, values="owner")
    trips = [replace(trip, sum=order, seed=seed) for seed, order in enumerate(SUMS)]
    pool.run(2, check_trips, *trips, replace(trip, layout="compact"), replace(trip, max_tokens=8, weights="late"))


@pytest.mark.parametrize("hidden", [1, 7, 129, 1000, 2880, 8192, 20001])
def test_awkward_hidden_size(pool, hidden):
    trip = Trip(tokens=5, hidden=hidden, biases=1)
    plain = [replace(trip, dtype=dtype, seed=seed) for seed, dtype in enumerate(ROW_TYPES)]
    cast = [replace(trip, fp8=scales, seed=seed + 3) for seed, scales in enumerate(SCALE_FORMATS)]
    pool.run(2, check_trips, *plain, *cast)


@pytest.mark.parametrize(("ranks", "experts"), [(3, 256), (4, 7), (8, 4099), (8, 8), (4, 3)])
def test_experts_that_do_not_divide(pool, ranks, experts):
    pool.run(ranks, check_trips, *in_every_layout(Trip(hidden=64, experts=experts, topk=3)))


def expert_ranges(rank):
    exchange = shared_exchange(rank)
    return exchange.local_experts(experts=256), exchange.local_experts(2, experts=256)


def test_lower_ranks_hold_the_extra_experts(pool):
    held = [range(86), range(86, 171), range(171, 256)]
    assert pool.run(3, expert_ranges) == [(each, held[2]) for each in held]


@pytest.mark.parametrize("layout", ["grouped", "slabs"])
def test_alignment_and_padding(pool, layout):
    trip = Trip(tokens=40, experts=6, topk=2, layout=layout, routing="skewed", fp8="pow2")
    trips = [
        replace(trip, alignment=alignment, zero=zero, max_tokens=max_tokens, seed=alignment)
        for alignment in (5, 128)
        for zero in ("gaps", "unused")
        for max_tokens in (None, 40)
    ]
    pool.run(2, check_trips, *trips)


def test_inputs_of_any_strides(pool):
    trip = Trip(strided=True, biases=2, values="owner", id_type=torch.int32)
    variants = trip, replace(trip, weights="late", fp8="float", cast_by_caller=True, layout="slabs")
    pool.run(2, check_trips, *(replace(each, seed=seed) for each in variants for seed in range(3)))

"""The FP8 cast, and the order and rounding of sums."""

from dataclasses import replace

import pytest
import torch

from support.compare import assert_same
from support.pool import shared_exchange
from support.trial import check_trips
from support.trip import LAYOUTS, ROW_TYPES, SCALE_FORMATS, SUMS, Trip


@pytest.mark.parametrize("dtype", ROW_TYPES, ids=str)
def test_cast_and_sum_over_the_whole_range(pool, dtype):
    trip = Trip(hidden=4096, topk=2, dtype=dtype, any_bits=True)
    pool.run(2, check_trips, *(replace(trip, fp8=each, seed=seed) for seed, each in enumerate(SCALE_FORMATS)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fp8", SCALE_FORMATS)
def test_column_major_scales(pool, layout, fp8):
    trip = Trip(tokens=5, hidden=1100, layout=layout, fp8=fp8, column_major_scales=True, zero="unused")
    exact = replace(trip, guarded=False, cast_by_caller=True, strided=True, seed=1)
    pool.run(3, check_trips, trip, exact, replace(trip, max_tokens=7, guarded=False, seed=2))


@pytest.mark.parametrize("order", SUMS)
@pytest.mark.parametrize("dtype", ROW_TYPES, ids=str)
def test_sums(pool, order, dtype):
    trip = Trip(topk=8, dtype=dtype, sum=order, routing="sparse")
    weighings = enumerate(("early", "late", "unused", None))
    trips = [replace(trip, weights=weights, biases=seed % 3, seed=seed) for seed, weights in weighings]
    pool.run(4, check_trips, *trips, replace(trip, layout="compact", biases=2))


def test_values_go_home(pool):
    trip = Trip(routing="repeated", values="owner")
    added = replace(trip, layout="compact", values="added", foreign_weights=True, seed=1)
    pool.run(4, check_trips, trip, replace(trip, sum="at_home", seed=2), replace(trip, layout="compact"), added)


def cast_with_nan(rank):
    x = torch.zeros(1, 256, dtype=torch.bfloat16)
    x[0, :3] = torch.tensor([torch.nan, 896, -2])
    ids = torch.zeros(1, 1, dtype=torch.int64)
    options = {"experts": 1, "quantize": "fp8", "scale_format": "pow2"}
    batch = shared_exchange(rank).dispatch(x.to(rank.device), ids.to(rank.device), **options)
    expected = torch.zeros(1, 256)
    expected[0, :3] = torch.tensor([torch.nan, 448, -1])
    assert_same("rows", batch.x, expected.to(torch.float8_e4m3fn))
    assert_same("scales", batch.scales, torch.tensor([[2.0, 2.0**-22]]))


def test_nan_and_zero_do_not_spoil_a_scale(pool):
    pool.run(1, cast_with_nan)

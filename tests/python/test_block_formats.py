"""The casts to MXFP8 and NVFP4, and the layouts of their scales."""

from dataclasses import replace

import pytest
import torch

import expertway
from support import block_formats
from support.compare import assert_same
from support.pool import new_exchange, shared_exchange
from support.trial import Trial, check_trips
from support.trip import LAYOUTS, ROW_TYPES, Trip

each_format = pytest.mark.parametrize("quantize", block_formats.GROUPS)


def trip_for(quantize, **fields):
    return Trip(block_format=quantize, global_scale=37.3 if quantize == "nvfp4" else None, **fields)


@each_format
def test_casts_match_the_reference(pool, quantize):
    """On a GPU, static sizes take the decode kernels. Each width ends in a partial group or word of scales."""
    trips = []
    for dtype in ROW_TYPES:
        trip = trip_for(quantize, tokens=(5, 3), topk=2, dtype=dtype, special_values=True, seed=len(trips))
        for sizes in ({}, {"max_tokens": 5}):
            trips.append(replace(trip, hidden=2080, any_bits=True, **sizes))
            trips.append(replace(trip, hidden=1040, global_scale=None, **sizes))
            trips.append(replace(trip, hidden=1094, strided=True, weights=None, **sizes))
    pool.run(2, check_trips, *trips)


@each_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scale_layouts(pool, quantize, layout):
    trip = trip_for(quantize, tokens=(70, 0, 63), hidden=224, experts=5, topk=3, layout=layout, zero="unused")
    tiled = replace(trip, tiled_scales=True)
    trips = [
        replace(trip, column_major_scales=True, max_tokens=70, guarded=False),
        tiled,
        replace(tiled, max_tokens=70, split=True, seed=1),
        replace(tiled, cast_by_caller=True, guarded=False, seed=2),
        replace(tiled, tokens=2, hidden=8448, max_tokens=2, guarded=False),
    ]
    pool.run(3, check_trips, *trips)


@each_format
def test_a_batch_larger_than_the_window(pool, quantize):
    trip = trip_for(quantize, tokens=(1300, 40), hidden=2048, topk=1, tiled_scales=True)
    pool.run(2, check_trips, trip, window_bytes=2 << 20)


def cast_here(exchange, x, quantize, **options):
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=exchange.device)
    return exchange.dispatch(x.to(exchange.device), ids, experts=1, **block_formats.options(quantize), **options)


def cast_every_value(rank, quantize):
    """Beside the format's largest value, so that those up to it are not scaled, and meet every tie."""
    group, largest = block_formats.GROUPS[quantize], 448 if quantize == "mxfp8" else 6
    for dtype in (torch.bfloat16, torch.float16):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        beside = torch.full((2**16 // 8, group), largest, dtype=dtype)
        beside[:, 3:11] = values.view(-1, 8)
        for x in (values.view(-1, 1024), beside.view(-1, 1024)):
            batch = cast_here(shared_exchange(rank), x, quantize)
            rows, scales = block_formats.cast(x, quantize)
            assert_same("scales", batch.scales, scales)
            assert_same("rows", batch.x, rows)


@each_format
def test_every_sixteen_bit_value(node_pool, quantize):
    node_pool.run(1, cast_every_value, quantize)


def cast_known_nvfp4(rank):
    x = torch.zeros(1, 64)
    x[0, :8] = torch.tensor([12, -1, 0.5, 1.5, 5, 7, -10, -0.0])
    x[0, 16:18] = torch.tensor([torch.nan, 1])
    x[0, 32:34] = torch.tensor([-torch.inf, 56])
    batch = cast_here(shared_exchange(rank), x, "nvfp4", global_scale=torch.tensor(4.0, device=rank.device))
    assert_same("scales", batch.scales.view(torch.float8_e4m3fn).float(), torch.tensor([[8, torch.nan, 448, 0]]))
    expected = torch.zeros(1, 32, dtype=torch.uint8)
    expected[0, [0, 1, 2, 3, 16]] = torch.tensor([0x97, 0x20, 0x64, 0x8E, 0x1F], dtype=torch.uint8)
    assert_same("rows", batch.x, expected)


def test_nvfp4_of_known_numbers(node_pool):
    node_pool.run(1, cast_known_nvfp4)


def cast_known_nvfp4_ue8m0(rank):
    x = torch.zeros(1, 82)
    x[0, :8] = torch.tensor([12, -1, 0.5, 1.5, 5, 7, -10, -0.0])
    x[0, 16:18] = torch.tensor([torch.nan, -1])
    x[0, 32:34] = torch.tensor([-torch.inf, 2.0**126])
    x[0, 64:66] = torch.tensor([2.0**-127, 2.0**-149])
    x[0, 80:82] = torch.tensor([6.001, 1])
    batch = cast_here(shared_exchange(rank), x, "nvfp4_ue8m0")
    scales = torch.tensor([[128, 255, 253, 1, 1, 128, 0, 0]], dtype=torch.uint8)
    assert_same("scales", batch.scales.view(torch.uint8), scales)
    expected = torch.zeros(1, 41, dtype=torch.uint8)
    expected[0, [0, 1, 2, 3, 16, 32, 40]] = torch.tensor([0x97, 0x20, 0x64, 0x8E, 0x2F, 0x01, 0x15], dtype=torch.uint8)
    assert_same("rows", batch.x, expected)


def test_nvfp4_with_ue8m0_scales_of_known_numbers(node_pool):
    node_pool.run(1, cast_known_nvfp4_ue8m0)


def test_extreme_and_bad_global_scales(node_pool):
    scales = (2.0**-126, 3e38, 0.0, -1.0, 1e-40, torch.inf, torch.nan)
    trip = Trip(tokens=4, block_format="nvfp4", any_bits=True, special_values=True)
    node_pool.run(1, check_trips, *(replace(trip, global_scale=each) for each in scales))


def test_debug_mode_accepts_the_casts(node_pool):
    plain = [trip_for(each, hidden=150, special_values=True) for each in block_formats.GROUPS]
    tiled = [replace(each, layout="slabs", any_bits=True, tiled_scales=True) for each in plain]
    node_pool.run(2, check_trips, *plain, *tiled, replace(plain[1], global_scale=-1.0), debug=True)


def disagree(rank, first, second):
    with new_exchange(rank) as exchange, pytest.raises(expertway.MismatchError) as raised:  # noqa: PT012
        Trial(rank, (first, second)[rank.rank]).run(exchange)
        exchange.synchronize()
    return str(raised.value)


@pytest.mark.parametrize(
    ("other", "name"), [(Trip(hidden=32, fp8="ue8m0"), "fp8"), (Trip(hidden=32, block_format="nvfp4"), "nvfp4")]
)
def test_ranks_that_disagree_about_the_format(pool, other, name):
    """With so few channels, MXFP8 and FP8 rows and scales have the same types and sizes."""
    for message in pool.run(2, disagree, Trip(hidden=32, block_format="mxfp8"), other):
        assert "disagree about quantize" in message
        assert "rank 0 has mxfp8" in message
        assert f"rank 1 has {name}" in message


def test_ranks_that_disagree_about_the_scales_of_nvfp4(pool):
    for message in pool.run(2, disagree, Trip(block_format="nvfp4"), Trip(block_format="nvfp4_ue8m0")):
        assert "disagree about scale_format" in message
        assert "rank 1 has ue8m0" in message


@pytest.fixture
def alone():
    with expertway.Exchange(device="cpu") as exchange:
        yield exchange


@pytest.mark.parametrize(
    ("quantize", "hidden", "options", "message"),
    [
        ("nvfp4", 33, {}, "x has 33 columns"),
        ("mxfp8", 32, {"scale_format": "pow2"}, "mxfp8 has its own"),
        ("mxfp8", 32, {"global_scale": torch.ones(1)}, "quantize is mxfp8"),
        ("nvfp4", 32, {"scale_format": "pow2"}, "scale_format is pow2"),
        ("nvfp4_ue8m0", 32, {"global_scale": torch.ones(1)}, "ue8m0, which has no global scale"),
        ("nvfp4", 32, {"global_scale": torch.ones(2)}, r"global_scale has shape \[2\]"),
        ("nvfp4", 32, {"global_scale": torch.ones(1).double()}, "global_scale.*float64"),
        ("nvfp4", 32, {"global_scale": 2.0}, "global_scale is a .*float"),
        ("fp8", 32, {"tiled_scales": True}, "quantize is fp8"),
        ("nvfp4", 32, {"tiled_scales": True, "column_major_scales": True}, "both set"),
        ("nvfp4", 32, {"tiled_scales": True, "out_scales": torch.zeros(100, 1).int()}, "out_scales has 100 rows"),
        ("nvfp4", 128, {"tiled_scales": True, "out_scales": torch.zeros(2, 128).int().T}, "must be contiguous"),
    ],
)
def test_bad_options(alone, quantize, hidden, options, message):
    with pytest.raises(expertway.InvalidArgumentError, match=message):
        cast_here(alone, torch.ones(2, hidden), quantize, **options)


def test_gradients_are_refused(alone):
    x = torch.ones(2, 32, requires_grad=True)
    with pytest.raises(expertway.InvalidArgumentError, match="quantize='mxfp8' cannot be differentiated"):
        cast_here(alone, x, "mxfp8").x.float().sum().backward()
    for call in (alone.dispatch, alone.send_dispatch):
        with pytest.raises(expertway.InvalidArgumentError, match="quantize='nvfp4' cannot be differentiated"):
            call(x, torch.zeros(2, 1, dtype=torch.int64), experts=1, quantize="nvfp4")
    with torch.no_grad():
        assert cast_here(alone, x, "nvfp4").x.shape == (2, 16)

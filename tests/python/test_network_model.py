"""The arithmetic of the network model, and the table that benchmarks/network_model.py makes of it."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from expertway.benchmark import network_model as model

SCRIPT = Path(__file__).parents[2] / "benchmarks/network_model.py"


def test_traffic_follows_the_wire_format():
    shape = model.Shape(ranks=16, tokens=128)
    assert model.expected_traffic(shape, "dispatch", slots=100) == (1152 + 2048 + 100 * (7424 + 64), 2)
    assert model.expected_traffic(shape, "combine", slots=100) == (64 + 2 * 256 + 100 * 14336, 3)


def test_odd_sizes_are_rounded_up():
    shape = model.Shape(ranks=6, ranks_per_node=2, relay=False, tokens=161, hidden=100, experts=12, topk=3, fp8=False)
    shape = replace(shape, dispatch_round_tokens=128, combine_round_tokens=32)
    assert model.expected_traffic(shape, "dispatch", slots=7) == (4 * (144 + 2 * 512) + 7 * (256 + 32), 4 * 3)
    assert model.expected_traffic(shape, "combine", slots=7) == (4 * (64 + 6 * 128) + 7 * 256, 4 * 7)


def test_one_node_sends_nothing():
    assert model.expected_traffic(model.Shape(ranks=8, tokens=128), "dispatch") == (0, 0)


def test_unequal_shares_are_refused():
    with pytest.raises(ValueError, match="ranks=24"):
        model.Shape(ranks=24, tokens=128)


@pytest.mark.parametrize("ranks", [16, 64, 256])
@pytest.mark.parametrize("relay", [True, False])
def test_expected_slots_match_sampled_routing(ranks, relay):
    generator = random.Random(ranks)
    tokens, counted = 8000, 0
    for _ in range(tokens):
        owners = {expert * ranks // 256 for expert in generator.sample(range(256), 8)}
        counted += len({owner // 8 if relay else owner for owner in owners if owner >= 8})
    assert model.expected_slots(model.Shape(ranks, tokens, relay)) == pytest.approx(counted, rel=0.01)


def test_local_work_overlaps_the_wire_only_between_rounds():
    costs = model.Costs(
        1, 2, 4, per_write_us=10, gigabytes_per_second=float("inf"), kernel_call_us=0, kernel_round_us=0
    )
    one_round = model.Shape(ranks=16, tokens=128)
    four_rounds = replace(one_round, dispatch_round_tokens=32)
    assert model.modelled_us(one_round, "dispatch", 100, costs) == 7 + 100 + 20
    assert model.modelled_us(four_rounds, "dispatch", 100, costs) == 7 + 100 + 50 / 4
    assert model.modelled_us(four_rounds, "dispatch", 8, costs) == 7 + 50 + 8 / 4
    slow_kernels = replace(costs, kernel_call_us=3, kernel_round_us=5)
    assert model.modelled_us(four_rounds, "dispatch", 100, slow_kernels) == 10 + 120 + 50 / 4


def test_one_node_takes_only_its_local_time():
    assert model.modelled_us(model.Shape(ranks=8, tokens=128), "combine", 100, model.Costs()) == 100


def test_local_times_follow_the_measured_ones_by_bytes():
    def combine_us(tokens, **shape):
        return model.within_node_us(model.Shape(8, tokens, **shape), "combine")

    measured = {tokens: times["combine"] for tokens, times in model.LOCAL_US.items()}
    assert {tokens: combine_us(tokens) for tokens in measured} == measured
    assert combine_us(512, hidden=3584, topk=4) == measured[128]
    assert combine_us(1) == measured[8]
    assert combine_us(68) == pytest.approx((measured[8] + measured[128]) / 2)
    assert combine_us(8192) == 2 * measured[4096]


def test_narrow_rows_get_longer_rounds():
    default = model.Shape(ranks=16, tokens=128)
    assert model.with_rounds_for_its_rows(default) == default
    narrow = model.with_rounds_for_its_rows(replace(default, hidden=2880, fp8=False))
    assert (narrow.dispatch_round_tokens, narrow.combine_round_tokens) == (512, 128)


def test_the_output_is_labelled_a_model_and_never_beats_the_wire():
    command = [sys.executable, SCRIPT, "--gigabytes-per-second", "25"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert output.startswith("A MODEL, not a measurement")
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"]
    figures = [[float(cell) for cell in row[:9]] for row in rows if row[0].isdigit()]
    assert [row[0] for row in figures] == [16, 32, 64, 128, 256] * 2
    for row in figures:
        for megabytes, _, wire_us, modelled_us in (row[1:5], row[5:9]):
            assert wire_us == pytest.approx(megabytes * 40, abs=3)
            assert modelled_us > wire_us

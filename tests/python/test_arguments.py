"""Wrong arguments are refused with their value, before anything is sent."""

import re

import pytest
import torch

import expertway
from expertway import InvalidArgumentError
from support import cluster
from support.cluster import ONE_NODE
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.thread_group import thread_groups
from support.trial import Trial, run_trips, verify_all
from support.trip import Trip

STATIC = Trip(max_tokens=16)  # On two ranks: x is [16, 256], ids are [16, 4], and the batch has 128 rows.


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


BAD_DISPATCHES = {
    "x of three dimensions": ({"x": zeros(16, 2, 128)}, "3|16, 2, 128"),
    "x without channels": ({"x": zeros(16, 0)}, r"\b0\b"),
    "x of an unknown type": ({"x": zeros(16, 256, dtype=torch.complex64)}, "complex64"),
    "float ids": ({"topk_ids": zeros(16, 4, dtype=torch.float32)}, "float32"),
    "too few ids": ({"topk_ids": zeros(15, 4, dtype=torch.int64)}, "15"),
    "too many columns": ({"topk_ids": zeros(16, 129, dtype=torch.int64), "topk_weights": None}, "129"),
    "weights of another shape": ({"topk_weights": zeros(16, 5, dtype=torch.float32)}, r"\b5\b"),
    "integer weights": ({"topk_weights": zeros(16, 4, dtype=torch.int32)}, "int32"),
    "too few scales": ({"scales": zeros(13, 2, dtype=torch.float32)}, "13"),
    "narrow scales": ({"scales": zeros(16, 2)}, "bfloat16"),
    "scales and a cast": ({"scales": zeros(16, 2, dtype=torch.float32), "quantize": "fp8"}, "scales"),
    "a cast of integers": ({"x": zeros(16, 256, dtype=torch.int8), "quantize": "fp8"}, "int8"),
    "unknown cast": ({"quantize": "fp4"}, "fp4"),
    "unknown layout": ({"layout": "ragged"}, "ragged"),
    "negative alignment": ({"alignment": -8}, "-8"),
    "no experts": ({"experts": None}, "experts"),
    "too many experts": ({"experts": 8193}, "8193"),
    "too many tokens": ({"max_tokens": 15}, r"(?=.*\b16\b)(?=.*\b15\b)"),
    "negative capacity": ({"capacity": -5}, "-5"),
    "negative budget": ({"sms": -3}, "-3"),
    "static with no size": ({"max_tokens": None, "exact": False}, "max_tokens"),
    "narrow out": ({"out": zeros(128, 255)}, "255"),
    "out of another type": ({"out": zeros(128, 256, dtype=torch.float16)}, r"\bfloat16"),
    "out below the capacity": ({"out": zeros(77, 256), "capacity": 128}, "77"),
    "wide out_scales": ({"quantize": "fp8", "out_scales": zeros(128, 77, dtype=torch.float32)}, "77"),
    "short expert_load": ({"expert_load": zeros(11, dtype=torch.int32)}, "11"),
}

BAD_COMBINES = {
    "too few rows": ({"y": zeros(127, 256)}, "127"),
    "integer rows": ({"y": zeros(128, 256, dtype=torch.int32)}, "int32"),
    "unknown sum": ({"sum": "tree"}, "tree"),
    "short late weights": ({"topk_weights": zeros(15, 4, dtype=torch.float32)}, "15"),
    "narrow bias": ({"bias": zeros(16, 255)}, "255"),
    "bias of another type": ({"bias": zeros(16, 256, dtype=torch.float32)}, "float32"),
    "three biases": ({"bias": [None, None, None]}, r"\b3\b"),
    "short out": ({"out": zeros(15, 256)}, "15"),
    "values alone": ({"values": zeros(128, dtype=torch.float32)}, "out_values"),
    "short values": ({"values": zeros(99, dtype=torch.float32), "out_values": zeros(16, 4, dtype=torch.float32)}, "99"),
}


def on_device(rank, arguments):
    return {name: each.to(rank.device) if torch.is_tensor(each) else each for name, each in arguments.items()}


def refuse(rank, call, changes, match, trip=STATIC):
    """Only rank 0 makes the bad call, in the middle of a trip that must then be correct."""
    exchange = shared_exchange(rank)
    trial = Trial(rank, trip)
    trial.dispatch(exchange)
    good = {
        "dispatch": {"x": trial.inputs["x"], "topk_ids": trial.inputs["ids"], "experts": 24, "max_tokens": 16},
        "combine": {"y": trial.inputs["y"], "batch": trial.batch},
        "replay": {"x": trial.inputs["x"], "topk_ids": trial.batch},
    }[call]
    try:
        if rank.rank == 0:
            with pytest.raises(InvalidArgumentError, match=match):
                (exchange.combine if call == "combine" else exchange.dispatch)(**good | on_device(rank, changes))
    finally:
        trial.combine(exchange)
    verify_all(exchange, trial)


@pytest.mark.parametrize("case", BAD_DISPATCHES)
def test_bad_dispatch(pool, case):
    pool.run(2, refuse, "dispatch", *BAD_DISPATCHES[case])


@pytest.mark.parametrize("case", BAD_COMBINES)
def test_bad_combine(pool, case):
    pool.run(2, refuse, "combine", *BAD_COMBINES[case])


def test_a_replay_of_other_tokens(pool):
    pool.run(2, refuse, "replay", {"x": zeros(15, 256)}, "15")


@pytest.mark.parametrize("trip", [Trip(layout="compact"), Trip(weights=None)], ids=["compact", "no weights"])
def test_a_combine_that_cannot_be_weighted(pool, trip):
    pool.run(2, refuse, "combine", {"weighted": True}, "weight", trip)


def misspell_an_option(rank):
    with pytest.raises(TypeError, match="alignement"):
        Trial(rank, Trip(extra={"alignement": 8})).dispatch(shared_exchange(rank))


def test_an_unknown_option(pool):
    pool.run(1, misspell_an_option)


def pass_other_devices(rank):
    ids = zeros(4, 2, dtype=torch.int64).to(rank.device)
    device = "cpu" if rank.device.type == "cuda" else "meta"
    with pytest.raises(InvalidArgumentError, match=f"(?i){device}"):
        shared_exchange(rank).dispatch(zeros(4, 8).to(device), ids, experts=2)


def test_a_tensor_on_another_device(pool):
    pool.run(1, pass_other_devices)


def contradict_the_exchange(rank):
    with new_exchange(rank, experts=24, topk=4, hidden=256) as exchange:
        for trip, match in [(Trip(hidden=264), "264"), (Trip(topk=5), r"\b5\b")]:
            with pytest.raises(InvalidArgumentError, match=match):
                Trial(rank, trip).dispatch(exchange)
        with pytest.raises(InvalidArgumentError, match="count_traffic"):
            exchange.traffic()
        (foreign,) = run_trips(rank, Trip(), exchange=exchange)
    alone = rank._replace(group=thread_groups(1)[0])
    with new_exchange(alone) as exchange, pytest.raises(InvalidArgumentError, match="of 2"):
        foreign.combine(exchange)


def test_calls_are_checked_against_the_exchange(pool):
    pool.run(2, contradict_the_exchange)


def start_three_calls(rank):
    exchange = shared_exchange(rank)
    a, b, c = trials = [Trial(rank, Trip(max_tokens=16, seed=seed)) for seed in range(3)]
    receives = [a.send_dispatch(exchange), b.send_dispatch(exchange)]
    with pytest.raises(InvalidArgumentError, match="receive"):
        c.send_dispatch(exchange)
    for receive in receives:
        receive()
    c.dispatch(exchange)
    for trial in trials:
        trial.combine(exchange)
    verify_all(exchange, *trials)


def test_a_third_call_in_flight(pool):
    pool.run(2, start_three_calls)


def send_a_huge_row(rank):
    config = {"window_bytes": SMALLEST_WINDOW[rank.device.type]}
    huge = Trip(tokens=3, hidden=1 << 19, topk=1)
    # Across nodes there is a second size, which is checked first.
    larger = dict(config)
    for name in ["network_bytes"] * (cluster.current() != ONE_NODE) + ["window_bytes"]:
        with pytest.raises(InvalidArgumentError, match=rf"{name} to \d+") as caught:
            Trial(rank, huge).dispatch(shared_exchange(rank, **larger))
        run_trips(rank, Trip(), **larger)
        larger[name] = int(re.search(rf"{name} to (\d+)", str(caught.value))[1])
    with new_exchange(rank, **larger) as exchange:
        run_trips(rank, huge, exchange=exchange)


def test_a_window_too_small_for_one_token_names_a_size_that_works(pool):
    pool.run(2, send_a_huge_row)


BAD_CONFIGS = [
    ({"experts": -4}, "-4"),
    ({"topk": 129}, "129"),
    ({"max_tokens": 1 << 24}, str(1 << 24)),
    ({"timeout": -1.5}, "-1.5"),
    ({"timeout": float("nan")}, "nan"),
    ({"window_bytes": -7}, "-7"),
    ({"sms": -2}, "-2"),
    ({"sms": 3}, "disagree about sms"),
    ({"window_bytes": 4 << 20}, "disagree about window_bytes"),
]


def create_badly_on_one_rank(rank, config, match):
    with pytest.raises(expertway.Error, match=match):
        new_exchange(rank, **(config if rank.rank == 1 else {}))


@pytest.mark.parametrize(("config", "match"), BAD_CONFIGS, ids=str)
def test_a_bad_config_on_one_rank_fails_on_all(pool, config, match):
    pool.run(2, create_badly_on_one_rank, config, match)


@pytest.mark.parametrize(("config", "match"), [({"device": "tpu"}, "tpu"), ({"group": "world"}, "world")], ids=str)
def test_a_bad_device_or_group(config, match):
    with pytest.raises(InvalidArgumentError, match=match):
        expertway.Exchange(**{"device": "cpu", **config})

"""A combine whose rows travel as FP8."""

from dataclasses import replace

import pytest
import torch

import expertway
from support import cluster
from support.compare import assert_same
from support.pool import new_exchange, shared_exchange
from support.trial import Trial, check_trips
from support.trip import ROW_TYPES, SUMS, Trip

FP8 = Trip(tokens=(9, 0, 14, 5), fp8_combine=True)


@pytest.mark.parametrize("dtype", ROW_TYPES, ids=str)
def test_sums_match_the_reference(pool, dtype):
    """On a GPU a `capacity` takes the streaming kernel, and the others the decode kernel."""
    trips = []
    for sizes in ({}, {"capacity": 256}):
        trip = replace(FP8, dtype=dtype, topk=8, seed=len(trips), **sizes)
        trips.append(replace(trip, hidden=2088, biases=2, special_values=True))
        trips.append(replace(trip, hidden=1101, strided=True, weights="late", biases=1))
        trips.append(replace(trip, hidden=1, routing="sparse"))
    pool.run(4, check_trips, *trips)


def test_the_whole_range(node_pool):
    trip = replace(FP8, hidden=640, any_bits=True, weights=None, topk=1)
    node_pool.run(4, check_trips, *(replace(trip, dtype=dtype) for dtype in ROW_TYPES))


@pytest.mark.parametrize("order", SUMS)
def test_every_kind_of_combine(pool, order):
    trip = replace(FP8, hidden=392, topk=6, sum=order, routing="sparse")
    trips = [
        replace(trip, values="owner"),
        replace(trip, layout="slabs", max_tokens=14, weights="late", split=True, seed=1),
        replace(trip, layout="compact", biases=1, seed=2),
        replace(trip, layout="compact", values="added", seed=3),
        replace(trip, weights=None, special_values=True, seed=4),
        replace(trip, tokens=1, hidden=2600, weights="late", sms=4, seed=5),  # Channels share each row.
    ]
    pool.run(4, check_trips, *trips)


def test_a_batch_larger_than_the_window(pool):
    trip = replace(FP8, tokens=(400, 30, 0), hidden=1160, values="owner")
    pool.run(3, check_trips, trip, replace(trip, sum="at_home", values=None), window_bytes=2 << 20)


def test_an_exchange_that_carries_on(node_pool):
    node_pool.run(4, check_trips, FP8, replace(FP8, sum="at_home"), carry_on=True)


def measure_error(rank):
    """Against exact sums, with a rank's sums as the terms."""
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(rank.size, 8, 1024, generator=generator)
    ids = torch.arange(rank.size).repeat(8, 1)
    exchange = shared_exchange(rank)
    batch = exchange.dispatch(terms[0].to(rank.device), ids.to(rank.device), experts=rank.size)
    out = exchange.combine(terms[rank.rank].repeat(rank.size, 1).to(rank.device), batch, quantize="fp8").cpu()
    error = out - terms.sum(0)
    relayed = cluster.current().sites(rank.size) != list(range(rank.size))
    largest = terms.abs().view(rank.size, 8, -1, 128).amax(-1).repeat_interleave(128, -1)
    bound = torch.maximum(terms.abs() / 16, largest / 229_376).sum(0)
    assert (error.abs() <= bound * (2.1 if relayed else 1)).all()
    assert 0.025 < error.norm() / terms.sum(0).norm() < (0.039 if relayed else 0.028)


def test_the_error_is_as_documented(pool):
    pool.run(4, measure_error)


def network_bytes(rank):
    exchange, sent = shared_exchange(rank), []
    trial = Trial(rank, Trip(tokens=32, hidden=4096))
    trial.dispatch(exchange)
    for quantize in (None, "fp8"):
        before = sum(each[0] for each in exchange.network_traffic())
        exchange.combine(trial.inputs["y"], trial.batch, quantize=quantize)
        sent.append(sum(each[0] for each in exchange.network_traffic()) - before)
    return sent


def test_half_the_bytes_cross_the_network(node_pool):
    for plain, cast in node_pool.across(cluster.Cluster(2)).run(4, network_bytes):
        assert 0.5 < cast / plain < 0.53


def test_debug_mode_accepts_it(node_pool):
    trips = [replace(FP8, hidden=hidden, biases=1, special_values=True) for hidden in (100, 256, 300)]
    node_pool.run(4, check_trips, *trips, replace(trips[2], split=True, sum="at_home"), debug=True)


def differentiate(rank):
    exchange, gradients = shared_exchange(rank), []
    for quantize in (None, "fp8"):
        torch.manual_seed(rank.rank)
        x, weights = (torch.randn(5, width).to(rank.device).requires_grad_() for width in (200, 2))
        batch = exchange.dispatch(x, torch.randint(4, (5, 2)).to(rank.device), weights, experts=4)
        out = exchange.combine(batch.x * 3, batch, quantize=quantize)
        gradients.append((out, *torch.autograd.grad(out, (x, weights), torch.randn(5, 200).to(rank.device))))
    plain, cast = gradients
    assert not torch.equal(cast[0], plain[0])
    assert_same("the gradient of x", cast[1], plain[1])
    assert_same("the gradient of the weights", cast[2], plain[2])


def test_gradients_take_the_cast_as_exact(node_pool):
    node_pool.run(2, differentiate)


def disagree(rank):
    both = "(?=.*rank 0 has none)(?=.*rank 1 has fp8)"
    with new_exchange(rank) as exchange, pytest.raises(expertway.MismatchError, match=f"about quantize{both}"):  # noqa: PT012
        Trial(rank, Trip(fp8_combine=rank.rank == 1)).run(exchange)
        exchange.synchronize()


def test_ranks_that_disagree(pool):
    pool.run(2, disagree)


def test_other_formats_are_refused():
    with expertway.Exchange(experts=1, device="cpu") as exchange:
        batch = exchange.dispatch(torch.ones(1, 32), torch.zeros(1, 1, dtype=torch.int64))
        with pytest.raises(expertway.InvalidArgumentError, match="quantize is nvfp4; a combine takes only fp8"):
            exchange.combine(batch.x, batch, quantize="nvfp4")

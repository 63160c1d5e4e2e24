"""A combine or replay that is given something other than its dispatch's routing."""

from dataclasses import replace

import pytest
import torch.distributed as dist

import expertway
from expertway import InvalidArgumentError
from support.pool import new_exchange, shared_exchange
from support.trial import Trial, run_trips, verify_all
from support.trip import Trip


def pass_what_was_received(rank):
    exchange = shared_exchange(rank)
    compact, grouped = (Trial(rank, Trip(256, hidden=64, layout=layout)) for layout in ("compact", "grouped"))
    compact.dispatch(exchange)
    grouped.dispatch(exchange)
    for combine in (exchange.combine, exchange.send_combine):
        for ids in (compact.batch.ids, compact.inputs["ids"]):
            with pytest.raises(InvalidArgumentError, match=r"Tensor; expected what dispatch returned"):
                combine(compact.inputs["y"], ids)
        with pytest.raises(InvalidArgumentError, match=r"topk_weights.*\[256, 4\]"):
            combine(grouped.inputs["y"], grouped.batch, topk_weights=compact.batch.weights)
        with pytest.raises(InvalidArgumentError, match=rf"^y .*\b{len(compact.batch.x)}\b"):
            combine(compact.inputs["y"], grouped.batch)
    compact.combine(exchange)
    grouped.combine(exchange)
    verify_all(exchange, compact, grouped)


def test_received_ids_and_weights_cannot_stand_for_those_sent(pool):
    pool.run(4, pass_what_was_received)


def use_a_routing_early(rank):
    exchange, trial = shared_exchange(rank), Trial(rank, Trip(max_tokens=16))
    arguments, options = trial.dispatch_arguments()
    pending = exchange.send_dispatch(*arguments, **options)
    for call, rows in ((exchange.combine, "y"), (exchange.dispatch, "x")):
        with pytest.raises(InvalidArgumentError, match="not been received"):
            call(trial.inputs[rows], pending.result)
    trial.batch = pending.receive()
    trial.combine(exchange)
    verify_all(exchange, trial)


def test_a_routing_that_has_not_been_received_is_refused(node_pool):
    node_pool.run(2, use_a_routing_early)


def replay_different_batches(rank):
    trip = Trip(max_tokens=16)
    with new_exchange(rank, window_bytes=2 << 20) as exchange:
        trial = run_trips(rank, trip, replace(trip, seed=1), exchange=exchange)[rank.rank]
        dist.barrier(rank.group)
        with pytest.raises(expertway.MismatchError, match="disagree about the batch"):  # noqa: PT012
            trial.dispatch(exchange, trial.batch)
            exchange.barrier()
            exchange.synchronize()


def test_ranks_replay_different_batches(pool):
    pool.run(2, replay_different_batches)

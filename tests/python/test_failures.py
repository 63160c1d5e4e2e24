"""Faults found while a call runs. Each must reach every rank, name its cause and end the exchange."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import expertway
from support.compare import assert_same
from support.pool import new_exchange
from support.trial import Trial, run_trips
from support.trip import Trip

STATIC = Trip(max_tokens=16)
SHORT_TIMEOUT = {"cpu": 1.0, "cuda": 0.3}  # CPU ranks may be short of cores.


def expect_failure(exchange, error, match, call):
    def call_and_wait():
        call(exchange)
        exchange.barrier()  # A rank that had already finished the call learns of the failure in its next.
        exchange.synchronize()

    with pytest.raises(error, match=match):
        call_and_wait()
    for later in (exchange.check, exchange.barrier):
        with pytest.raises(error, match=match):
            later()


def check_guards(trial):
    for name, guard in trial.guards.items():
        guard.check(name)


def send_a_bad_id(rank, trip, bad):
    trial = Trial(rank, trip)
    if rank.rank == 1:
        trial.inputs["ids"][11, 2:3].copy_(torch.tensor([bad], dtype=trip.id_type))
    with new_exchange(rank) as exchange:
        expect_failure(exchange, expertway.BadIdError, rf"(?<![\d-]){bad}\b", trial.dispatch)
    check_guards(trial)
    run_trips(rank, Trip())  # Other exchanges are unharmed.


@pytest.mark.parametrize(
    ("trip", "bad"),
    [(Trip(), 24), (replace(STATIC, id_type=torch.int32, split=True), -2), (replace(STATIC, layout="compact"), 2**32)],
    ids=["one past the end", "negative", "valid in its low 32 bits"],
)
def test_a_bad_id(pool, trip, bad):
    pool.run(3, send_a_bad_id, trip, bad)


def read_a_failed_batch(rank, sizes):
    x = torch.randn(32, 256, device=rank.device)
    ids = torch.randint(8, (32, 2), device=rank.device)
    ids[15, 1] = 8
    with new_exchange(rank, sms=4) as exchange:
        # The GPU is kept busy so that the call returns its batch before the kernel has failed.
        torch.cuda._sleep(10**8)
        batch = exchange.dispatch(x, ids, experts=8, layout="compact", **sizes)
        with pytest.raises(expertway.BadIdError, match=r"topk_ids\[15, 1\] is 8"):
            exchange.synchronize()
    assert_same("counts", batch.counts, torch.zeros_like(batch.counts))
    assert_same("ids", batch.ids, torch.full_like(batch.ids, -1))


@pytest.mark.parametrize("sizes", [{"max_tokens": 32}, {"capacity": 32}], ids=["decode", "streaming"])
def test_a_failed_dispatch_leaves_an_empty_batch_for_queued_kernels(gpu_pool, sizes):
    gpu_pool.run(1, read_a_failed_batch, sizes)


def stop_before_the_rows(rank, layout):
    """Rank 1 sends its counts, but not its rows, which do not fit the window. The last channel has none to wait for."""
    x = torch.ones(49, 8192, device=rank.device)
    ids = torch.zeros(49, 1, dtype=torch.long, device=rank.device)
    config = {"experts": 2, "max_tokens": 49, "sms": 8, "window_bytes": 2 << 20}
    with new_exchange(rank, timeout=SHORT_TIMEOUT[rank.device.type], **config) as exchange:
        pending = exchange.send_dispatch(x, ids, layout=layout)
        assert pending.reads_input
        if rank.rank == 0:
            batch = pending.result
            if batch.ids is not None:
                batch.ids.fill_(0)
            expect_failure(exchange, expertway.PeerTimeoutError, "rank 1", lambda _: pending.receive())
            assert batch.counts.tolist() == [0]
            assert batch.ids is None or batch.ids.eq(-1).all()
        dist.barrier(rank.group)


@pytest.mark.parametrize("layout", ["grouped", "compact"])
def test_a_peer_that_stops_in_a_dispatch_leaves_an_empty_batch(node_pool, layout):
    node_pool.run(2, stop_before_the_rows, layout)


def overflow(rank, layout, needed, exact):
    trial = Trial(rank, Trip(tokens=7, experts=4, topk=2, routing="hot", layout=layout, capacity=needed))
    arguments, options = trial.dispatch_arguments()
    short = Trial(rank, replace(trial.trip, tokens=1, capacity=needed - 1))
    options |= {"out": short.outputs["rows"], "capacity": None, "exact": exact}
    with new_exchange(rank) as exchange:
        both_numbers = rf"(?=.*\b{needed}\b)(?=.*\b{needed - 1}\b)"
        expect_failure(exchange, expertway.CapacityError, both_numbers, lambda it: it.dispatch(*arguments, **options))
    check_guards(short)


@pytest.mark.parametrize(
    ("layout", "needed", "exact"),
    [("grouped", 28, False), ("slabs", 14, False), ("compact", 14, False), ("grouped", 28, True)],
)
def test_one_row_too_many(pool, layout, needed, exact):
    pool.run(2, overflow, layout, needed, exact)


def disagree(rank, change):
    trial = Trial(rank, replace(STATIC, **change) if rank.rank == 1 else STATIC)
    with new_exchange(rank, sms=2) as exchange:
        expect_failure(exchange, expertway.MismatchError, "rank", trial.run)
    check_guards(trial)


@pytest.mark.parametrize(
    "change",
    [{"hidden": 512}, {"topk": 3}, {"experts": 26}, {"layout": "compact"}, {"sms": 1}, {"sum": "at_home"}],
    ids=lambda change: next(iter(change)),
)
def test_ranks_disagree_about_an_option(pool, change):
    pool.run(2, disagree, change)


def make_different_calls(rank, other_call):
    with new_exchange(rank) as exchange:
        first, second = run_trips(rank, STATIC, replace(STATIC, seed=1), exchange=exchange)
        calls = {"dispatch": second.dispatch, "barrier": expertway.Exchange.barrier, "other batch": second.combine}
        dist.barrier(rank.group)
        expect_failure(exchange, expertway.MismatchError, "rank", calls[other_call] if rank.rank else first.combine)


@pytest.mark.parametrize("other_call", ["dispatch", "barrier", "other batch"])
def test_combine_meets_a_different_call(pool, other_call):
    pool.run(2, make_different_calls, other_call)


def leave_out_the_last_rank(rank, phase, trip):
    absent = rank.size - 1
    trial = Trial(rank, trip)
    with new_exchange(rank, timeout=SHORT_TIMEOUT[rank.device.type]) as exchange:
        if phase == "combine":
            dist.barrier(rank.group)
            trial.dispatch(exchange)
            exchange.synchronize()
            dist.barrier(rank.group)
        match = rf"(?=.*rank {absent}\b)(?=.*{phase})"
        call = expertway.Exchange.barrier if phase == "barrier" else getattr(trial, phase)
        if rank.rank != absent:
            expect_failure(exchange, expertway.PeerTimeoutError, match, call)
            if phase == "combine":
                nan = torch.full((16, trip.hidden), torch.nan, dtype=trip.dtype)
                assert_same("the output of a failed combine", trial.outputs["out"], nan)
        dist.barrier(rank.group)
        if rank.rank == absent:
            expect_failure(exchange, expertway.PeerTimeoutError, match, call)


@pytest.mark.parametrize(
    ("ranks", "phase", "trip"),
    [(2, "dispatch", Trip()), (4, "combine", STATIC), (2, "barrier", STATIC)],
    ids=["dispatch", "combine", "barrier"],
)
def test_a_timeout_names_the_peer_and_the_phase(pool, ranks, phase, trip):
    pool.run(ranks, leave_out_the_last_rank, phase, trip)


def exceed_max_tokens(rank):
    x, ids = torch.ones(129 - rank.rank, 8), torch.zeros(129 - rank.rank, 1, dtype=torch.int64)
    inputs = x.to(rank.device), ids.to(rank.device)
    with new_exchange(rank, experts=2, max_tokens=128, timeout=SHORT_TIMEOUT[rank.device.type]) as exchange:
        if rank.rank == 0:
            with pytest.raises(expertway.InvalidArgumentError, match=r"(?=.*\b129\b)(?=.*\b128\b)"):
                exchange.dispatch(*inputs)
        else:
            pending = exchange.send_dispatch(*inputs)
            counts = pending.result.counts
            expect_failure(exchange, expertway.PeerTimeoutError, "rank 0", lambda _: pending.receive())
            assert_same("the counts of a failed dispatch", counts, torch.zeros(1, dtype=torch.int32))


def test_a_rank_over_capacity_does_not_leave_its_peer_waiting(pool):
    pool.run(2, exceed_max_tokens)


def close_at_once(rank):
    trial = Trial(rank, STATIC)
    with new_exchange(rank) as exchange:
        trial.dispatch(exchange)
        receive = trial.send_combine(exchange)
        if rank.rank == 1:
            dist.barrier(rank.group)
        receive()
        del receive  # A pending call would keep the window mapped.
    if rank.rank == 0:
        dist.barrier(rank.group)
    trial.verify()
    with pytest.raises(expertway.InvalidArgumentError, match="closed"):
        exchange.barrier()


def test_a_rank_may_close_while_its_peer_is_still_in_a_call(pool):
    pool.run(2, close_at_once)

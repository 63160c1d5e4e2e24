"""The counters of running ranks, and whom their report names."""

import ctypes
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway import InvalidArgumentError
from expertway.statistics import gather
from support.cluster import MOCK_FABRIC, Cluster
from support.graphs import capture
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.trial import Trial, run_trips
from support.trip import Trip

DELAY = 0.1  # Far longer than a call, on a busy machine too.
STEPS = 4
DECODE = Trip(layout="slabs", max_tokens=16, weights="late")


def counting(rank):
    return shared_exchange(
        rank, statistics=True, count_traffic=True, window_bytes=2 * SMALLEST_WINDOW[rank.device.type]
    )


def expert_tokens_of(trial):
    ids = trial.data.ids
    return torch.bincount(ids[ids >= 0], minlength=trial.trip.experts).tolist()


def padded(tokens, experts):
    return tokens + [0] * (experts - len(tokens))


def count(rank, trip):
    exchange = counting(rank)
    start, before = exchange.statistics(), exchange.traffic()
    (trial,) = run_trips(rank, trip, exchange=exchange)
    trial.dispatch(exchange, trial.batch)
    report = gather(exchange, rank.group, since=start)
    assert report.calls == 3
    assert padded(report.expert_tokens, trip.experts) == expert_tokens_of(trial)
    # The homes count from their choices what the experts' ranks measure as they copy.
    for peer, (old, new) in enumerate(zip(before, exchange.traffic(), strict=True)):
        if peer != rank.rank:
            assert report.table("dispatch_bytes")[peer, rank.rank] == new.dispatch_bytes - old.dispatch_bytes
            assert report.table("combine_bytes")[peer, rank.rank] == new.combine_bytes - old.combine_bytes
    assert report.table("dispatch_bytes").any()


COUNTED = {
    "exact": Trip(topk=12),
    "decode": replace(DECODE, routing="sparse", fp8="float", hidden=1000),
    "decode with shared rows": Trip(tokens=(1, 0, 2, 1), max_tokens=2, fp8_combine=True, hidden=2500),
    "split at home": replace(DECODE, sum="at_home", split=True, routing="repeated", capacity=256),
    "compact": Trip(layout="compact", max_tokens=16),
    "streamed": Trip(tokens=(1500, 0, 700, 3), hidden=512, routing="skewed"),
}


@pytest.mark.parametrize("case", COUNTED)
def test_tokens_and_bytes_are_those_that_moved(pool, case):
    pool.run(4, count, COUNTED[case])


def replay_graph(rank):
    exchange, trial = counting(rank), Trial(rank, DECODE)
    trial.run(exchange)
    exchange.synchronize()
    graph = capture(lambda: trial.run(exchange))
    start = exchange.statistics()
    for _ in range(3):
        graph.replay()
    report = gather(exchange, rank.group, since=start)
    assert report.calls == 6
    assert padded(report.expert_tokens, DECODE.experts) == [3 * tokens for tokens in expert_tokens_of(trial)]


def test_graph_replays_count(gpu_pool):
    gpu_pool.run(4, replay_graph)


def run_steps(rank, trial, exchange, before_call):
    """`before_call` is given the step and the call's name."""
    trial.dispatch(exchange)
    trial.combine(exchange)
    exchange.synchronize()
    dist.barrier(rank.group)
    start = exchange.statistics()
    for step in range(STEPS):
        for call in ("dispatch", "combine"):
            before_call(step, call)
            getattr(trial, call)(exchange)
            exchange.synchronize()
    return gather(exchange, rank.group, since=start, threshold=0.2)


def run_late(rank, trip, late_ranks, late_call):
    """`late_ranks` has one for each step."""

    def dawdle(step, call):
        if (rank.rank, call) == (late_ranks[step], late_call):
            time.sleep(DELAY)

    return run_steps(rank, Trial(rank, trip), counting(rank), dawdle)


LATE = {
    "decode dispatch": (DECODE, 2, "dispatch"),
    "combine with late weights": (DECODE, 0, "combine"),
    "decode combine": (Trip(max_tokens=16), 3, "combine"),
    "split dispatch": (replace(DECODE, split=True), 3, "dispatch"),
    "exact dispatch": (Trip(), 1, "dispatch"),
    "streaming combine": (Trip(values="owner"), 1, "combine"),
}


@pytest.mark.parametrize("case", LATE)
def test_the_report_names_a_slowed_rank(pool, case):
    trip, slow, call = LATE[case]
    for report in pool.run(4, run_late, trip, [slow] * STEPS, call):
        assert [(each.rank, each.before) for each in report.slow_ranks] == [(slow, call)], str(report)
        assert not report.slow_links, str(report)
        assert str(report).startswith(f"Rank {slow} ")
        # No wait is counted twice.
        assert max(report.table(f"{call}_wait_ns")[:, slow]) <= report.seconds * 1e9


def test_ranks_that_take_turns_at_being_late_are_not_named(pool):
    report = pool.run(4, run_late, DECODE, range(STEPS), "dispatch")[0]
    assert report.table("dispatch_wait_ns").any(axis=0).all()
    assert report.findings() == ["No rank or link stands out."], str(report)


def run_with_slow_link(rank, sender, receiver):
    """The receiver's NIC holds back the writes that have the sender's rows in them."""
    marker, at_target = 0x3F813F823F833F84, 1
    trial = Trial(rank, DECODE)
    if rank.rank == sender:
        trial.inputs["x"].view(torch.int64).fill_(marker)
    hold = ctypes.CDLL(str(MOCK_FABRIC)).mock_fabric_hold
    hold.argtypes, hold.restype = (ctypes.c_uint8, ctypes.c_uint64), None

    def hold_rows(_step, call):
        if call == "dispatch":
            if rank.rank == receiver:
                hold(at_target, marker)
                threading.Timer(2 * DELAY, hold, (at_target, 0)).start()
            dist.barrier(rank.group)

    return run_steps(rank, trial, counting(rank), hold_rows)


@pytest.mark.parametrize("mode", ["relay", "direct"])
def test_the_report_names_a_slowed_link_and_not_the_ranks_behind_it(cpu_pool, mode):
    report = cpu_pool.across(Cluster(2, mode, "efa")).run(4, run_with_slow_link, 1, 3)[0]
    assert [(each.sender, each.receiver) for each in report.slow_links] == [(1, 3)], str(report)
    assert not report.slow_ranks, str(report)
    assert str(report).startswith("The link from rank 1 (node 0) to rank 3 (node 1) is slow")


def carry_on(rank):
    def dawdle(_step, call):
        if (rank.rank, call) == (1, "combine"):
            time.sleep(DELAY)

    with new_exchange(rank, statistics=True, carry_on=True) as exchange:
        report = run_steps(rank, Trial(rank, DECODE), exchange, dawdle)
        assert [each.rank for each in report.slow_ranks] == [1], str(report)
        exchange.rejoin(rank.group)
        totals = exchange.statistics()
        assert (totals.calls, totals.expert_tokens, set(totals.peers)) == (0, [], {(0,) * 5})


def test_an_exchange_that_carries_on_counts_until_it_is_rejoined(node_pool):
    node_pool.run(3, carry_on)


def gather_without_rank_1(rank):
    with new_exchange(rank, statistics=rank.rank != 1) as exchange:
        run_trips(rank, DECODE, exchange=exchange)
        with pytest.raises(InvalidArgumentError, match="rank 1: this exchange keeps no statistics"):
            gather(exchange, rank.group)


def test_ranks_may_differ_but_a_report_needs_them_all(node_pool):
    node_pool.run(2, gather_without_rank_1)


def test_the_variable_is_the_default(monkeypatch):
    monkeypatch.setenv("EXPERTWAY_STATISTICS", "on")
    assert expertway.Exchange(device="cpu", experts=3).statistics().expert_tokens == [0, 0, 0]
    with pytest.raises(InvalidArgumentError, match="EXPERTWAY_STATISTICS=1"):
        expertway.Exchange(device="cpu", statistics=False).statistics()
    monkeypatch.setenv("EXPERTWAY_STATISTICS", "often")
    with pytest.raises(InvalidArgumentError, match="EXPERTWAY_STATISTICS is 'often'"):
        expertway.Exchange(device="cpu")

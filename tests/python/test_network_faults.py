"""Peers on other nodes that fail, die or send nonsense."""

import os
import re
import signal
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway.launch import LocalRanks, RankError
from support.cluster import Cluster, needs_network
from support.pool import DEADLINE, new_exchange
from support.trial import Trial, run_trips
from support.trip import Trip
from support.windows import memory_at, windows

STATIC = Trip(max_tokens=16)


def fail_far_away(rank):
    trial = Trial(rank, STATIC)
    if rank.rank == rank.size - 1:
        trial.inputs["ids"][3, 1:2].fill_(99)
    # Longer than the test may take, so only word from the failed rank can end the others' wait.
    with new_exchange(rank, timeout=10 * DEADLINE, window_bytes=2 << 20) as exchange:
        with pytest.raises(expertway.BadIdError, match=rf"on rank {rank.size - 1}\b.*topk_ids\[3, 1\] is 99"):  # noqa: PT012
            trial.dispatch(exchange)
            exchange.synchronize()
        dist.barrier(rank.group)


@pytest.mark.parametrize("where", [Cluster(3), Cluster(3, "direct"), Cluster(3, link="cxi")], ids=str)
def test_an_error_reaches_every_node_at_once(node_pool, where):
    node_pool.across(where).run(6, fail_far_away)


def lose_a_rank(rank, how, folder):
    Cluster(2).enter(rank.rank, rank.size)
    exchange = new_exchange(rank, timeout=1, window_bytes=2 << 20)
    (trial,) = run_trips(rank, STATIC, exchange=exchange)
    dist.barrier(rank.group)
    if rank.rank == 3:
        os.kill(os.getpid(), how)
    time.sleep(0.2)
    with pytest.raises(expertway.PeerTimeoutError) as caught:
        trial.combine(exchange)
    exchange.close()
    (folder / str(rank.rank)).write_text(str(caught.value))


@needs_network
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_survivors_name_a_lost_rank_and_can_close(how, tmp_path):
    with (
        LocalRanks(4, grace=DEADLINE / 4) as ranks,
        pytest.raises(RankError, match=r"^--- rank 3 of 4 (?!(?s:.*)--- rank)"),
    ):
        ranks.run(lose_a_rank, how, tmp_path, timeout=DEADLINE / 4)
    for rank in range(3):
        assert re.search(r"(for|to) rank 3\b", (tmp_path / str(rank)).read_text())


def leave_a_relay_in_its_send_half(rank):
    trial = Trial(rank, STATIC)
    with new_exchange(rank, timeout=1, window_bytes=2 << 20) as exchange:
        receive = trial.send_dispatch(exchange)
        if rank.rank == 2:
            match = "rank 1 to start the call, or for rank 0 to relay"
            with pytest.raises(expertway.PeerTimeoutError, match=match):  # noqa: PT012
                receive()
                exchange.synchronize()
        dist.barrier(rank.group)


def test_a_timeout_also_names_the_relay(node_pool):
    node_pool.across(Cluster("aba")).run(3, leave_a_relay_in_its_send_half)


def receive_nonsense(rank, trip, call, fraction):
    """Between the halves, some words of all that the network can write to become small numbers or any numbers."""
    before = windows()
    trial = Trial(rank, trip)
    with new_exchange(rank, window_bytes=256 << 10, network_bytes=2 << 20) as exchange:
        ((_, end),) = windows() - before
        if call == "combine":
            trial.dispatch(exchange)
        receive = getattr(trial, f"send_{call}")(exchange)
        exchange.synchronize()
        dist.barrier(rank.group)
        words = memory_at(end - exchange.network_bytes, end).view(torch.int32)
        generator = torch.Generator().manual_seed(trip.seed)
        harmed = torch.rand(len(words), generator=generator) < fraction
        shifts = torch.randint(32, (len(words),), generator=generator)
        words[harmed] = (torch.randint(-(2**31), 2**31, (len(words),), generator=generator) >> shifts).int()[harmed]
        dist.barrier(rank.group)
        try:
            receive()
            outcome = "passed"
        except (expertway.MismatchError, expertway.CapacityError) as error:
            outcome = "refused" if "out of range" in str(error) else "other"
        dist.barrier(rank.group)
    for name, guard in trial.guards.items():
        guard.check(name)
    return outcome


@pytest.mark.parametrize(
    ("call", "trip"),
    [
        ("dispatch", STATIC),
        ("dispatch", replace(STATIC, layout="compact")),
        ("dispatch", replace(STATIC, layout="slabs", fp8="float")),
        ("combine", STATIC),
        ("combine", replace(STATIC, sum="at_home", values="owner")),
    ],
)
def test_numbers_from_the_network_never_become_wild_addresses(cpu_pool, call, trip):
    pool = cpu_pool.across(Cluster(2))
    outcomes = [
        pool.run(2, receive_nonsense, replace(trip, seed=seed), call, 0.01 * (1 + seed % 4)) for seed in range(16)
    ]
    assert any("refused" in each for each in outcomes), outcomes

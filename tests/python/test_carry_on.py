"""Exchanges that mask failed ranks, and ranks that join them later."""

import os
import pickle
import random
import signal
import time
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway.launch import LocalRanks, RankError
from support.cluster import ONE_NODE, Cluster, needs_network
from support.graphs import capture
from support.pool import DEADLINE, SMALLEST_WINDOW, new_exchange
from support.random_trip import random_trip
from support.survivor import Survivor, masked_ranks
from support.trial import Trial, run_trips, verify_all
from support.trip import LAYOUTS, Trip

ANYWHERE = pytest.mark.parametrize(
    "where", [ONE_NODE, Cluster(2, "direct"), Cluster(-2, "direct", "efa")], ids=["one node", "tcp", "reordered"]
)
BRIEF = 1.0  # A timeout that tests wait out.
NEVER = 10 * DEADLINE  # One that they cannot.
STATIC = Trip(max_tokens=16)
STREAMED = Trip(tokens=700, hidden=1024, experts=12, topk=3)


def carrying_on(rank, /, timeout=NEVER, **config):
    sizes = {"window_bytes": SMALLEST_WINDOW[rank.device.type], "network_bytes": 8 << 20}
    return new_exchange(rank, carry_on=True, timeout=timeout, **sizes | config)


def survive(rank, exchange, trip, lost):
    """A trip that ends with exactly the ranks `lost` masked."""
    trial = Survivor(rank, trip)
    trial.run(exchange)
    verify_all(exchange, trial)
    assert masked_ranks(exchange) == set(lost)
    return trial


def any_trips(rank, seed):
    generator = random.Random(seed)
    for number in range(12):
        tokens = tuple(generator.randint(0, generator.choice((4, 70, 300))) for _ in range(rank.size))
        yield random_trip(generator, tokens, generator.randint(1, 400), 11, generator.randint(1, 6), seed + number)


def lose_nobody(rank):
    with carrying_on(rank) as exchange:
        run_trips(rank, *any_trips(rank, rank.size), exchange=exchange)
        assert masked_ranks(exchange) == set()
        assert exchange.mode == "direct"


@ANYWHERE
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_with_every_rank_the_results_are_as_ever(node_pool, where, ranks):
    node_pool.across(where).run(ranks, lose_nobody)


def lose_an_absent_rank(rank):
    with carrying_on(rank, BRIEF) as exchange:
        survive(rank, exchange, STATIC, [])
        for trip in any_trips(rank, 7) if rank.rank != 1 else []:
            assert survive(rank, exchange, trip, [1]).absent == {1}
        dist.barrier(rank.group)


@ANYWHERE
def test_steps_finish_without_a_rank_that_stays_away(node_pool, where):
    node_pool.across(where).run(4, lose_an_absent_rank)


def lose_a_rank_with_its_rows_due(rank, trip):
    """Rank 2's output is too small, which it finds out after it has sent its counts and first rounds."""
    with carrying_on(rank) as exchange:
        if rank.rank == 2:
            trial = Trial(rank, replace(trip, guarded=False, extra={"capacity": 1}))
            with pytest.raises(expertway.CapacityError):  # noqa: PT012
                trial.dispatch(exchange)
                exchange.synchronize()
        else:
            survive(rank, exchange, trip, [2])
        dist.barrier(rank.group)


@ANYWHERE
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_that_fails_leaves_at_once_and_its_rows_are_zero(node_pool, where, layout):
    trip = replace(STREAMED, layout=layout, max_tokens=700, fp8="float", sms=2)
    node_pool.across(where).run(3, lose_a_rank_with_its_rows_due, trip)


def lose_a_rank_between_calls(rank, trip):
    with carrying_on(rank, BRIEF) as exchange:
        trial, again = Survivor(rank, trip), Survivor(rank, replace(trip, seed=5, routing_seed=trip.seed))
        trial.dispatch(exchange)
        if rank.rank != 0:
            trial.combine(exchange)
            assert trial.lost_in_combine == {0}
            trial.missing = trial.without({0})  # For every token, since it sent nothing.
            again.run(exchange, trial.batch)
            assert not again.absent
            verify_all(exchange, trial, again)
        dist.barrier(rank.group)


@ANYWHERE
@pytest.mark.parametrize(
    "trip",
    [replace(STREAMED, weights="late", biases=1), Trip(layout="compact", values="added", split=True)],
    ids=["streamed", "compact"],
)
def test_a_combine_and_a_replay_do_without_a_rank_that_dispatched(node_pool, where, trip):
    node_pool.across(where).run(3, lose_a_rank_between_calls, trip)


def wait_for_one_that_waits(rank):
    """Rank 0 masks rank 2 at once, and rank 1 only after the timeout. So rank 0 waits longer than that for rank 1."""
    timeout = 2 * BRIEF
    with carrying_on(rank, timeout) as exchange:
        if rank.rank == 0:
            exchange.mask(2)
        if rank.rank != 2:
            exchange.barrier()
            exchange.synchronize()
            time.sleep(timeout / 4 * rank.rank)
            survive(rank, exchange, STATIC, [2])
        dist.barrier(rank.group)


@ANYWHERE
def test_a_rank_that_a_failed_one_holds_up_is_not_masked(node_pool, where):
    node_pool.across(where).run(3, wait_for_one_that_waits)


def write_late(rank):
    """Rank 1's large parcels land while the others' small ones wait, in both lanes, to be received."""
    with carrying_on(rank, window_bytes=8 << 20, network_bytes=32 << 20) as exchange:
        trials = [Survivor(rank, replace(STATIC, hidden=8, seed=seed)) for seed in (1, 2)]
        late = [Survivor(rank, Trip(tokens=100, max_tokens=100, hidden=3000, seed=seed)) for seed in (3, 4)]
        if rank.rank != 1:
            exchange.mask(1)
        for turn in (False, True):
            if turn == (rank.rank == 1):
                receives = [trial.send_dispatch(exchange) for trial in (late if turn else trials)]
                exchange.network_traffic()  # Waits for the writes.
            dist.barrier(rank.group)
        for receive in receives:
            receive()
        mine = late if rank.rank == 1 else trials
        for trial in mine:
            trial.combine(exchange)
        verify_all(exchange, *mine)
        assert masked_ranks(exchange) == ({0, 2, 3} if rank.rank == 1 else {1})
        dist.barrier(rank.group)


@ANYWHERE
def test_late_writes_harm_nothing_and_their_rank_finds_itself_alone(node_pool, where):
    node_pool.across(where).run(4, write_late)


def see_different_batches(rank):
    """Only rank 2's batch must stream, and rank 0 does not know of it. So only rank 0 pushes in its send halves."""
    with carrying_on(rank, BRIEF, window_bytes=2 << 20) as exchange:
        if rank.rank == 0:
            exchange.mask(2)
        big, small = (Survivor(rank, replace(STREAMED, tokens=(5, 5, last), weights="late")) for last in (700, 5))
        big.dispatch(exchange)
        small.dispatch(exchange)
        for receive in (big.send_combine(exchange), small.send_combine(exchange)):
            receive()
        verify_all(exchange, big, small)
        assert masked_ranks(exchange) == [{2}, set(), {0}][rank.rank]
        dist.barrier(rank.group)


@ANYWHERE
def test_ranks_with_different_masks_still_work_together(node_pool, where):
    node_pool.across(where).run(3, see_different_batches)


def disagree(rank):
    with carrying_on(rank) as exchange:
        with pytest.raises(expertway.MismatchError, match="topk"):  # noqa: PT012
            Trial(rank, replace(STATIC, topk=2 + rank.rank)).dispatch(exchange)
            exchange.synchronize()
        exchange.rejoin(rank.group)
        survive(rank, exchange, STATIC, [])


def test_a_disagreement_is_still_an_error_and_rejoining_revives(node_pool):
    node_pool.run(2, disagree)


class StoreGroup:
    """Some of the ranks, with the methods of an mpi4py communicator. It needs nothing from the others."""

    def __init__(self, path, ranks, rank):
        self._store, self._ranks, self._rank, self._turns = dist.FileStore(str(path)), ranks, rank, count()

    def Get_rank(self):
        return self._ranks.index(self._rank)

    def Get_size(self):
        return len(self._ranks)

    def allgather(self, mine):
        turn = next(self._turns)
        self._store.set(f"{turn}/{self._rank}", pickle.dumps(mine))
        return [pickle.loads(self._store.get(f"{turn}/{rank}")) for rank in self._ranks]


def among(rank, folder, processes, place=None):
    """This process as rank `place` of 4, in a group of `processes`."""
    group = StoreGroup(folder / "-".join(map(str, processes)), processes, rank.rank)
    return rank._replace(group=group, rank=rank.rank if place is None else place, size=4)


def grow(rank, folder):
    """Ranks 2 and 0 begin, in that order. On a GPU, a graph captured then goes on working."""
    trial, graph = Trial(rank, replace(STATIC, guarded=False)), None
    if rank.rank in (0, 2):
        exchange = carrying_on(among(rank, folder, [2, 0]), size=4, rank=rank.rank)
        assert [node >= 0 for node in exchange.nodes] == [True, False, True, False]
        old = survive(rank, exchange, STATIC, [1, 3])
        if rank.device.type == "cuda":
            graph = capture(lambda: trial.run(exchange))
        exchange.rejoin(rank.group)
        with pytest.raises(expertway.InvalidArgumentError, match="until that is rejoined"):
            old.combine(exchange)
    else:
        exchange = carrying_on(rank)
    with exchange:
        for seed in (1, 2, 3):
            trial.load(seed)
            trial.run(exchange) if graph is None else graph.replay()
            verify_all(exchange, trial)
        survive(rank, exchange, STREAMED, [])
        dist.barrier(rank.group)


@ANYWHERE
def test_the_group_grows_up_to_its_size(node_pool, where, tmp_path):
    node_pool.across(where).run(4, grow, tmp_path)


def replace_a_rank(rank, where, folder):
    """Process 4 takes the place of rank 1, which is killed."""
    where.enter(rank.rank, rank.size)
    process, later = rank.rank, among(rank, folder, [0, 4, 2, 3], 1 if rank.rank == 4 else None)
    if process == 4:
        exchange = carrying_on(later, BRIEF)
    else:
        first = among(rank, folder, [0, 1, 2, 3])
        exchange = carrying_on(first, BRIEF)
        trial = Survivor(first, STREAMED)
        trial.dispatch(exchange)
        if process == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        trial.combine(exchange)
        trial.verify()
        survive(first, exchange, STATIC, [1])
        exchange.rejoin(later.group)
    for trip in (STATIC, STREAMED, replace(STATIC, seed=2)):
        survive(later, exchange, trip, [])
    exchange.close()
    (folder / f"done{process}").touch()


@pytest.mark.parametrize("where", [ONE_NODE, pytest.param(Cluster("abbaa", "direct"), marks=needs_network)], ids=str)
def test_a_new_process_replaces_a_killed_one(where, tmp_path):
    with LocalRanks(5, grace=DEADLINE) as ranks, pytest.raises(RankError, match=r"^--- rank 1 of 5 died [^\n]*$"):
        ranks.run(replace_a_rank, where, tmp_path, timeout=DEADLINE)
    assert {path.name for path in tmp_path.glob("done*")} == {"done0", "done2", "done3", "done4"}


def misuse(rank):
    def refused(text, error=expertway.InvalidArgumentError):
        return pytest.raises(error, match=text)

    for config, text in [
        ({"size": 1}, "size is 1; expected from the group's 2"),
        ({"rank": 2}, "rank is 2; expected 0 to 1"),
        ({"rank": 0}, "processes 0 and 1 of the group are both rank 0"),
        ({"mode": "relay"}, "has no relays"),
        ({"debug": True}, "debug mode cannot check"),
    ]:
        with refused(text):
            carrying_on(rank, **config)
    with refused("without carry_on"):
        new_exchange(rank, size=3)
    with refused("carry_on: rank 0 has 0", expertway.MismatchError):
        new_exchange(rank, carry_on=rank.rank == 1)
    with refused("timeout", expertway.MismatchError):
        carrying_on(rank, 5 + rank.rank)
    with new_exchange(rank) as plain:
        for call in (plain.masked, lambda: plain.mask(1 - rank.rank), lambda: plain.rejoin(rank.group)):
            with refused("created with carry_on"):
                call()
    with carrying_on(rank) as exchange:
        for peer in (-1, rank.rank, 2):
            with refused(f"rank is {peer}; expected"):
                exchange.mask(peer)
        with refused(r"out has shape \[3\]"):
            exchange.masked(torch.empty(3, dtype=torch.int32, device=rank.device))
        trial = Survivor(rank, STATIC)
        receive = trial.send_dispatch(exchange)
        with refused("a call is in flight"):
            exchange.rejoin(rank.group)
        receive()
        trial.combine(exchange)
        verify_all(exchange, trial)


def test_misuse_is_refused_and_leaves_the_exchange_usable(node_pool):
    node_pool.run(2, misuse)

"""Peers of a pipeline, tables, collectives or replicas that stay away, die or are interrupted."""

import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway.launch import LocalRanks, RankError
from support.cluster import ONE_NODE, Cluster, needs_network
from support.peers import options_of
from support.pool import DEADLINE


def waiting_calls(rank, timeout):
    """By name: an object, and a call of it that needs the last rank."""
    options = options_of(rank, timeout=timeout)
    x = torch.zeros((1, 4), device=rank.device)
    mapping = torch.zeros((rank.size, 1), dtype=torch.int32, device=rank.device)
    pipeline = expertway.Pipeline(rank.group, max_bytes=16, **options)
    tables = expertway.Tables(rank.group, entries=1, hidden=1, **options)
    gather, reduce = (expertway.Collectives(rank.group, spare_bytes=rank.size << 20, **options) for _ in range(2))
    replicas = expertway.Replicas(rank.group, spare_bytes=16, **options)
    return {
        "receive": (pipeline, lambda: pipeline.receive(x, rank.size - 1)),
        "barrier": (tables, tables.barrier),
        "all_gather": (gather, lambda: gather.all_gather(gather.storage)),
        "all_reduce": (reduce, lambda: reduce.all_reduce(reduce.storage.view(torch.float32))),
        "copy_weights": (replicas, lambda: replicas.copy_weights(replicas.storage.view(1, -1), x, mapping)),
    }


def time_out(calls):
    """Returns the errors' words."""
    words = []
    for name, (peers, call) in calls.items():
        with pytest.raises(expertway.PeerTimeoutError, match=f"^{name} failed on rank") as caught:  # noqa: PT012
            call()
            peers.synchronize()
        with pytest.raises(expertway.PeerTimeoutError, match="has ended"):
            call()
        words.append(str(caught.value))
    return words


def stay_away(rank):
    calls = waiting_calls(rank, timeout=0.2)
    words = time_out(calls) if rank.rank == 0 else []
    dist.barrier(rank.group)
    for peers, _ in calls.values():
        peers.close()
    return words


def test_every_wait_has_a_deadline_and_names_the_peer(transfer_pool):
    words, _ = transfer_pool.run(2, stay_away)
    assert [bool(re.search(r"waiting for rank 1\b", each)) for each in words] == [True] * 5


def lose_a_rank(rank, where, folder):
    where.enter(rank.rank, rank.size)
    calls = waiting_calls(rank, timeout=0.3)
    dist.barrier(rank.group)
    if rank.rank == 1:
        time.sleep(0.5)  # Lets the other leave the barrier.
        os.kill(os.getpid(), signal.SIGKILL)
    words = time_out(calls)
    for peers, _ in calls.values():
        peers.close()
    (folder / "words").write_text("\n".join(words))


@pytest.mark.parametrize("where", [ONE_NODE, pytest.param(Cluster(2), marks=needs_network)], ids=str)
def test_a_survivor_names_a_killed_rank_and_can_close(where, tmp_path):
    with LocalRanks(2, grace=DEADLINE) as ranks, pytest.raises(RankError, match="rank 1 of 2"):
        ranks.run(lose_a_rank, where, tmp_path, timeout=DEADLINE)
    assert len(re.findall(r"(?:for|to) rank 1\b", (tmp_path / "words").read_text())) == 5


def interrupt(rank):
    with expertway.Pipeline(rank.group, max_bytes=4, **options_of(rank, timeout=10 * DEADLINE)) as pipeline:
        out = torch.zeros(1, device=rank.device)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        error = KeyboardInterrupt if rank.rank == 0 else expertway.CallInterruptedError
        with pytest.raises(error):  # noqa: PT012
            if rank.rank == 0:
                threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            pipeline.receive(out, 1 - rank.rank)
            pipeline.synchronize()
        signal.signal(signal.SIGINT, before)
        dist.barrier(rank.group)


def test_ctrl_c_ends_a_wait_on_both_ranks(node_pool):
    node_pool.run(2, interrupt)

"""Ranks of one node that are killed with their exchange open."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

import expertway
from expertway.launch import LocalRanks, RankError
from support.pool import DEADLINE, new_exchange
from support.thread_group import thread_groups
from support.trial import Trial, run_trips
from support.trip import Trip

STATIC = Trip(max_tokens=16)


def outlive_rank_3(rank, folder):
    trial = Trial(rank, STATIC)
    with new_exchange(rank, timeout=1, window_bytes=2 << 20) as exchange:
        dist.barrier(rank.group)
        trial.dispatch(exchange)
        exchange.synchronize()
        dist.barrier(rank.group)
        if rank.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(expertway.PeerTimeoutError) as caught:  # noqa: PT012
            trial.combine(exchange)
            exchange.synchronize()
    alone = rank._replace(group=thread_groups(1)[0], rank=0, size=1)
    with new_exchange(alone, window_bytes=2 << 20) as exchange:
        run_trips(alone, STATIC, exchange=exchange)
    (folder / str(rank.rank)).write_text(str(caught.value))


def test_survivors_name_a_killed_rank_and_can_still_use_their_device(node_pool, tmp_path):
    with LocalRanks(4, node_pool.device_type, grace=DEADLINE / 2) as ranks, pytest.raises(RankError) as caught:
        ranks.run(outlive_rank_3, tmp_path, timeout=DEADLINE)
    assert str(caught.value) == "--- rank 3 of 4 died with exit code -9"
    for rank in range(3):
        assert re.search(r"^combine .* waiting for rank 3\b", (tmp_path / str(rank)).read_text())


def shared_files(pid):
    """The name of each file that a process has mapped as shared and writable, by its device and inode."""
    found = re.findall(r"^\S+ rw-s \S+ (\S+ \d+) +(.*)$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    return dict(found)


def die_in_a_call(rank, folder):
    before = shared_files("self")
    exchange = new_exchange(rank, window_bytes=2 << 20)
    Trial(rank, STATIC).send_dispatch(exchange)
    made = {file: name for file, name in shared_files("self").items() if file not in before}
    children = "".join(each.read_text() for each in Path("/proc/self/task").glob("*/children")).split()
    (folder / str(rank.rank)).write_text(json.dumps([made, children, os.getppid()]))
    dist.barrier(rank.group)
    os.kill(os.getpid(), signal.SIGKILL)


def test_killing_every_rank_leaves_no_shared_memory(tmp_path):
    """The kernel frees a file that has no name once no process holds it."""
    with LocalRanks(2) as ranks, pytest.raises(RankError, match="exit code -9"):
        ranks.run(die_in_a_call, tmp_path, timeout=DEADLINE)
    for rank in range(2):
        made, children, parent = json.loads((tmp_path / str(rank)).read_text())
        assert list(made.values()) == ["/memfd:expertway (deleted)"]
        assert children == []
        for survivor in (parent, os.getpid()):
            assert not made.keys() & shared_files(survivor).keys()

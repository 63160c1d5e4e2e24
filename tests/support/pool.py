"""Rank processes that last for the whole test run, so that start-up is paid once."""

import functools
from contextlib import suppress
from typing import NamedTuple

import pytest

import expertway
from expertway.launch import LocalRanks, RankError
from support.cluster import MOCK_FABRIC, ONE_NODE, Cluster

RANKS = 8
TIMEOUT = 5.0  # For exchanges: short, so that a broken kernel fails fast.
DEADLINE = 40.0  # For a whole function.
GPU_SMS = 8  # Leaves half of the GPU free beside eight waiting ranks.
SMALLEST_WINDOW = {"cpu": 256 << 10, "cuda": 2 << 20}


def new_exchange(rank, /, **config):
    """An exchange with a short timeout and a small SM budget."""
    defaults = {"timeout": TIMEOUT, "sms": GPU_SMS if rank.device.type == "cuda" else 1}
    return expertway.Exchange(rank.group, device=rank.device, **{**defaults, **config})


@functools.cache
def shared_exchange(rank, **config):
    """Like `new_exchange`, but kept for later tests, which also shows that no call depends on an earlier one."""
    return new_exchange(rank, **config)


def _forget_exchanges(_rank):
    shared_exchange.cache_clear()


def _run_in(rank, where, function, /, *args, **kwargs):
    where.enter(rank.rank, rank.size)
    return function(rank, *args, **kwargs)


class Processes:
    """Starts its processes on first use, and again after a test has broken them."""

    def __init__(self, device_type):
        self.device_type = device_type
        self._ranks = None
        self._cluster = ONE_NODE

    def run(self, cluster, ranks, function, /, *args, deadline=DEADLINE, **kwargs):
        __tracebackhide__ = True
        if self._ranks is None or self._ranks.closed:
            self._ranks = LocalRanks(RANKS, self.device_type, grace=TIMEOUT + 1, preload=["pytest", "hypothesis"])
        try:
            if cluster != self._cluster:
                self._ranks.run(_forget_exchanges, timeout=deadline)
                self._cluster = cluster
            return self._ranks.run(_run_in, cluster, function, *args, ranks=ranks, timeout=deadline, **kwargs)
        except RankError as error:
            self._recover()
            raise AssertionError(str(error)) from None

    def _recover(self):
        """Keeps the processes only if all still answer, which those with a faulted GPU context do not."""
        with suppress(RankError):
            self._ranks.run(_forget_exchanges, timeout=2 * TIMEOUT)
            return
        self.close()

    def close(self):
        if self._ranks is not None:
            self._ranks.close()


class Pool(NamedTuple):
    processes: Processes
    cluster: Cluster = ONE_NODE

    @property
    def device_type(self):
        return self.processes.device_type

    def across(self, where):
        """The same processes as another cluster."""
        if where != ONE_NODE and not expertway.built_with_network():
            pytest.skip("Expertway was built without the network transport")
        if where.link != "tcp" and not MOCK_FABRIC.exists():
            pytest.skip(f"{MOCK_FABRIC} has not been built")
        return Pool(self.processes, where)

    def run(self, ranks, function, /, *args, **kwargs):
        """Calls a module-level `function(Rank, *args, **kwargs)` on `ranks` processes and returns their results."""
        __tracebackhide__ = True
        if ranks == 1 and self.cluster != ONE_NODE:
            pytest.skip("one rank cannot be on several nodes")
        return self.processes.run(self.cluster, ranks, function, *args, **kwargs)

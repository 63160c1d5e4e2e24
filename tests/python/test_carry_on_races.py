"""Ranks and channels that stall at the worst moment of an exchange that carries on."""

import ctypes
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from expertway.group import as_group
from expertway.launch import LocalRanks
from support.cluster import Cluster
from support.pool import DEADLINE, new_exchange
from support.survivor import masked_ranks


def rows_for(rank, tokens, hidden=8):
    """Every token is for rank 1 of 2."""
    return torch.full((tokens, hidden), 10.0 + rank.rank), torch.ones(tokens, 1, dtype=torch.int64)


def wake_to_an_old_manifest(rank, later_tokens):
    """Rank 1 stops with its socket full, so rank 0's next manifest is still queued when its lane is used again."""
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid(), rank.group)
    sizes = {"window_bytes": 128 << 20, "network_bytes": 400 << 20}
    with new_exchange(rank, experts=2, max_tokens=8, carry_on=True, timeout=1, **sizes) as exchange:
        large = rows_for(rank, 1 if rank.rank else 8, 1 << 18)
        if rank.rank == 1:
            pending = exchange.send_dispatch(*large)
            exchange.network_traffic()
            dist.barrier(rank.group)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.3)
            pending.receive()
            batch = exchange.dispatch(*rows_for(rank, 2), out=torch.full((16, 8), -1.0))
            rows = batch.x[: batch.counts[0], 0].tolist()
            assert rows in ([[11, 11], [0, 0, 11, 11]] if masked_ranks(exchange) else [[10, 10, 11, 11]])
        else:
            dist.barrier(rank.group)
            time.sleep(0.2)
            try:
                exchange.dispatch(*large)
                for tokens in (2, later_tokens, later_tokens):
                    exchange.dispatch(*rows_for(rank, tokens))
            finally:
                os.kill(pids[1], signal.SIGCONT)
        dist.barrier(rank.group)


@pytest.mark.parametrize("later_tokens", [0, 5])
def test_a_queued_write_keeps_its_bytes_after_its_peer_is_masked(cpu_pool, later_tokens):
    cpu_pool.across(Cluster(2, "direct")).run(2, wake_to_an_old_manifest, later_tokens)


def stall_two_channels(rank):
    """Rank 1's first channel masks rank 2 and runs ahead. Rank 2 then sends, to channels that wake in turn."""

    def threads():
        return set(map(int, os.listdir("/proc/self/task")))

    libc, sizes = ctypes.CDLL(None), {"window_bytes": 32 << 20, "network_bytes": 100 << 20}
    with new_exchange(rank, experts=3, carry_on=True, timeout=2, sms=3, **sizes) as exchange:
        if rank.rank < 2:
            exchange.mask(1 - rank.rank)
        numbers, before = torch.arange(1.0, 37 if rank.rank < 2 else 1), threads()
        batch = exchange.dispatch(numbers[:, None].repeat(1, 1 << 17), torch.full((len(numbers), 1), 2))
        pending = exchange.send_combine(batch.x, batch)
        dist.barrier(rank.group)
        # A handler is given the signal's number, so these threads sleep for 2 and 3 seconds.
        for thread, seconds in zip(sorted(threads() - before), (2, 3), strict=True) if rank.rank == 1 else ():
            libc.signal(seconds, ctypes.cast(libc.sleep, ctypes.c_void_p))
            threading.Timer(0.8, libc.tgkill, (os.getpid(), thread, seconds)).start()
        time.sleep([3.2, 0, 2.4][rank.rank])
        sums = pending.receive()[:, 0]
        assert ((sums == numbers) | (sums == 0) & (2 in masked_ranks(exchange))).all(), sums
        dist.barrier(rank.group)


def test_a_channel_that_has_given_up_frees_nothing_that_another_reads():
    with LocalRanks(3, grace=DEADLINE) as ranks:  # Its own processes, since it changes their signal handlers.
        ranks.run(stall_two_channels, timeout=DEADLINE)


def wait_for_a_busy_rank(rank):
    """Rank 0 has no part in rank 2's long batch, which keeps rank 1 in the call for longer than the timeout."""
    # The last deadline grows with `size`, and must outlast that batch on a slow machine too.
    with new_exchange(rank, experts=3, carry_on=True, timeout=1, window_bytes=8 << 20, size=20) as exchange:
        if rank.rank != 1:
            exchange.mask(2 - rank.rank)
        tokens = 1_000_000 if rank.rank == 2 else 1
        x, ids = torch.ones(1, 1 << 14).expand(tokens, -1), torch.full((tokens, 1), -1)
        dist.barrier(rank.group)
        exchange.dispatch(x, ids)
        exchange.barrier()
        assert masked_ranks(exchange) & {0, 1, 2} == [{2}, set(), {0}][rank.rank]
        dist.barrier(rank.group)


def test_a_rank_that_is_moving_rows_is_not_masked(cpu_pool):
    cpu_pool.run(3, wait_for_a_busy_rank)


class Breaking:
    """A group, with the methods of an mpi4py communicator, whose nth gather fails."""

    def __init__(self, rank, nth):
        self._rank, self._nth, self.gathers = rank, nth, 0

    def Get_rank(self):
        return self._rank.rank

    def Get_size(self):
        return self._rank.size

    def allgather(self, mine):
        self.gathers += 1
        if self.gathers == self._nth:
            raise ConnectionError("a process died")
        return as_group(self._rank.group).all_gather(mine)


def break_off_rejoining(rank):
    with new_exchange(rank, experts=2, carry_on=True, window_bytes=2 << 20, network_bytes=2 << 20) as exchange:
        exchange.rejoin(whole := Breaking(rank, None))
        for nth in range(whole.gathers - 3, whole.gathers + 1):
            with pytest.raises(ConnectionError):
                exchange.rejoin(Breaking(rank, nth))
            dist.barrier(rank.group)
            for _ in range(3):
                x, ids = rows_for(rank, nth)
                batch = exchange.dispatch(x, ids)
                assert torch.equal(exchange.combine(batch.x, batch), x)


def test_a_rejoin_that_breaks_off_has_changed_all_or_nothing(cpu_pool):
    cpu_pool.run(2, break_off_rejoining)

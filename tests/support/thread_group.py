"""Groups whose ranks are threads of this process, with the methods of an mpi4py communicator."""

import threading

from support.pool import DEADLINE


class ThreadGroup:
    def __init__(self, rank, slots, barrier):
        self._rank, self._slots, self._barrier = rank, slots, barrier

    def Get_rank(self):
        return self._rank

    def Get_size(self):
        return len(self._slots)

    def allgather(self, mine):
        self._slots[self._rank] = mine
        self._barrier.wait()
        everyones = list(self._slots)
        self._barrier.wait()
        return everyones


def thread_groups(size):
    """One view of a new group for each of its ranks."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=DEADLINE)
    return [ThreadGroup(rank, slots, barrier) for rank in range(size)]

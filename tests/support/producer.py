"""Stands in for experts that are still running: it writes their rows late, block by block, and signals each."""

import random
import threading
import time
from contextlib import contextmanager

import torch
import torch.distributed as dist

HEAD_START = 0.03  # Seconds, in which a combine that did not wait would read every row.
PAUSE = 0.0003
GPU_CYCLES_PER_SECOND = 1.5e9


class Producer:
    """Takes the rows out of `y`, leaving NaN. Expert `e` has `counts[e]` of them from row `offsets[e]`.

    A block's counter, `signals[e]` or `signals[e, block]`, stays just short of `value` until its rows are back. Those
    of empty blocks never reach it.
    """

    def __init__(self, rank, y, counts, offsets, signals, value, block_rows=None):
        self._rank, self._y, self._signals, self._value = rank, y, signals, value
        self._results = y.clone()
        self._steps = []
        for expert, (count, offset) in enumerate(zip(counts.tolist(), offsets.tolist(), strict=False)):
            size = block_rows or max(count, 1)
            for block, first in enumerate(range(0, count, size)):
                end = min(first + size, count)
                rows = (expert, slice(first, end)) if y.dim() == 3 else slice(offset + first, offset + end)
                self._steps.append((rows, (expert, block) if block_rows else expert))
        random.Random(rank.rank).shuffle(self._steps)
        self._produce(lambda seconds: None)  # Loads the kernels.

    @contextmanager
    def running(self):
        """The current stream has waited for it afterwards."""
        self._y.fill_(torch.nan)
        self._signals.fill_(self._value - 1)
        if self._y.is_cuda:
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
        dist.barrier(self._rank.group)
        if self._y.is_cuda:
            side = torch.cuda.Stream()
            with torch.cuda.stream(side):
                self._produce(lambda seconds: torch.cuda._sleep(int(seconds * GPU_CYCLES_PER_SECOND)))
            yield
            torch.cuda.current_stream().wait_stream(side)
            return
        thread = threading.Thread(target=self._produce, args=(time.sleep,))
        thread.start()
        try:
            yield
        finally:
            thread.join()

    def _produce(self, sleep):
        sleep(HEAD_START)
        for number, (rows, counter) in enumerate(self._steps):
            self._y[rows].copy_(self._results[rows])
            self._signals[counter].fill_(self._value + number % 2)
            sleep(PAUSE)

"""One rank's part in an episode."""

import gc
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import expertway
from expertway.launch import Rank
from soak.board import open_board, wait_until
from soak.plan import Burst, Episode, Mix
from support import reference
from support.checks import check_batch
from support.compare import assert_same
from support.survivor import Survivor, masked_ranks
from support.trial import Trial

LONGEST_DELAY = 0.003
DELAYED_TRIPS = 100
LONGEST_HOLD = 60.0
BALLAST_FLOATS = 1 << 25  # Larger than any GPU's cache.


class _Player:
    def __init__(self, rank: Rank, episode: Episode, record: np.void, exchange: expertway.Exchange) -> None:
        self.rank, self.record, self.exchange = rank, record, exchange
        self.delays = random.Random(f"{episode.name}/{rank.rank}")
        self.delay_chance = episode.delay_chances[rank.rank]
        self.delay_share = 1.0
        self.on_gpu = rank.device.type == "cuda"
        self.side = None
        if self.on_gpu and rank.rank < torch.cuda.device_count():  # One for each GPU.
            self.side, self.ballast = torch.cuda.Stream(), torch.zeros(BALLAST_FLOATS, device=rank.device).add_(1)
            torch.cuda.synchronize()

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.delays.random() < self.delay_chance * self.delay_share:
            time.sleep(self.delays.random() ** 4 * LONGEST_DELAY)
        if self.side is not None and self.side.query():
            with torch.cuda.stream(self.side):
                self.ballast.add_(1)
        self.record["in_call"] = True
        try:
            return function(*arguments, **options)
        finally:
            self.record["in_call"] = False

    def play(self, step: Mix | Burst) -> None:
        if self.record["hold"]:
            if self.on_gpu:
                torch.cuda.synchronize()
            self.record["held"] = True
            wait_until(lambda: not self.record["hold"], LONGEST_HOLD)
        self.record["steps_begun"] += 1
        # A long burst would otherwise be mostly sleep.
        self.delay_share = min(1, DELAYED_TRIPS / step.trips) if isinstance(step, Burst) else 1
        calls, verify = self._mix(step) if isinstance(step, Mix) else self._burst(step)
        try:
            calls()
            self.exchange.synchronize()
        except expertway.Error:
            # On the CPU, whatever a call has returned must be right, even if the next one fails.
            if not self.on_gpu:
                verify()
            raise
        verify()

    def _mix(self, mix: Mix) -> tuple[Callable[[], None], Callable[[], None]]:
        trials = [(Survivor if self.exchange.carry_on else Trial)(self.rank, trip) for trip in mix.trips]

        def calls() -> None:
            receivers = {}
            for name, index in mix.calls:
                if name == "barrier":
                    self.call(self.exchange.barrier)
                elif name == "receive":
                    self.call(receivers.pop(index))
                else:
                    trial = trials[index]
                    replayed = [trials[mix.replays[index]].batch] if name == "dispatch" and index in mix.replays else []
                    method = getattr(trial, f"send_{name}" if trial.trip.split else name)
                    receivers[index] = self.call(method, self.exchange, *replayed)

        def verify() -> None:
            for trial in trials:
                if trial.out is not None:
                    trial.verify()
                    self.record["trips"] += 1
                elif trial.batch is not None:
                    check_batch(trial)

        return calls, verify

    def _burst(self, burst: Burst) -> tuple[Callable[[], None], Callable[[], None]]:
        """An expert adds its rank's number, plus one. Every sum is exact in any order."""
        rank, generator = self.rank, torch.Generator().manual_seed(burst.seed + self.rank.rank)
        shape = (burst.trips, burst.tokens[rank.rank])
        x = torch.randint(1 << 20, (*shape, burst.hidden), generator=generator).float()
        ids = torch.randint(-1, burst.experts, (*shape, burst.topk), generator=generator)
        added = (reference.owners(ids, burst.experts, rank.size) + 1).sum(2, keepdim=True)
        expected = x * (ids >= 0).sum(2, keepdim=True) + added
        x, ids, out = (each.to(rank.device) for each in (x, ids, torch.full_like(x, torch.nan)))
        options = {"experts": burst.experts, "max_tokens": max(*burst.tokens, 1)}
        done = 0

        def calls() -> None:
            nonlocal done
            for rows, choices, result in zip(x, ids, out, strict=True):
                batch = self.call(self.exchange.dispatch, rows, choices, **options)
                self.call(self.exchange.combine, batch.x.add_(rank.rank + 1), batch, out=result)
                done += 1

        def verify() -> None:
            assert_same("combined [trip, token, channel] ", out[:done], expected[:done])
            self.record["quick_trips"] += done

        return calls, verify


def _held() -> set[str]:
    """The process's descriptors, threads and windows."""
    held = {line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:expertway" in line}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The listing's own.
            held.add(f"descriptor {descriptor.name} for {descriptor.readlink()}")
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            held.add(f"thread {thread.name}")
    return held


def _play_steps(rank: Rank, episode: Episode, record: np.void, faults: bool) -> None:
    with expertway.Exchange(rank.group, device=rank.device, **episode.config) as exchange:
        player = _Player(rank, episode, record, exchange)
        dist.barrier(rank.group)  # A rank may be killed only once no other needs the group.
        record["pid"] = os.getpid()
        for number, step in enumerate(episode.steps):
            try:
                player.play(step)
            except Exception as error:
                if exchange.carry_on or not (faults and isinstance(error, expertway.PeerTimeoutError)):
                    raise AssertionError(f"step {number} failed: {step}") from error
                record["failed_at"], record["error"] = time.monotonic(), str(error).encode()
                return
        if exchange.carry_on:
            record["masked"] = sum(1 << each for each in masked_ranks(exchange))


def play_episode(rank: Rank, episode: Episode, folder: Path, faults: bool) -> None:
    record = open_board(folder, rank.size)[rank.rank]
    episode.cluster.enter(rank.rank, rank.size)
    os.environ.update(episode.variables)
    before = _held()
    _play_steps(rank, episode, record, faults)
    gc.collect()  # A `Pending` in a traceback keeps its window.

    def left() -> set[str]:
        # CUDA opens descriptors and starts threads of its own whenever it likes.
        return {each for each in _held() - before if rank.device.type == "cpu" or "expertway" in each}

    # A thread that has been joined is still listed for a moment.
    assert wait_until(lambda: not left(), 2), f"the closed exchange left {sorted(left())}"
    record["closed_at"] = time.monotonic()

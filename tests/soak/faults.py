"""Kills or stops one rank of a running episode, and judges what the others made of it."""

import os
import random
import re
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from soak.board import wait_until
from soak.plan import Episode, Recipe

# Beyond the timeouts: the drain of a closing exchange, and a busy machine.
SLACK_SECONDS = 20.0


class Fault(NamedTuple):
    kind: str  # "kill", "stop" (until the others have closed) or "pause" (for about the timeout).
    victim: int
    step: int
    moment: str  # "in a call", "anywhere" or "between steps".
    delay: float
    pause: float


class Strike(NamedTuple):
    at: float
    in_call: bool


def plan_fault(recipe: Recipe, episode: Episode) -> Fault:
    generator = random.Random(f"{episode.name}/fault")
    # Under MPS, a process that dies with a kernel running can take the GPU's other processes along.
    moments = ["between steps"] + (["in a call"] * 6 + ["anywhere"] * 2) * (recipe.device == "cpu")
    moment = generator.choice(moments)
    return Fault(
        kind=generator.choice(("kill", "kill", "kill", "stop", "stop", "pause")),
        victim=generator.randrange(episode.ranks),
        step=generator.randrange(len(episode.steps) - 1),
        moment=moment,
        delay=generator.random() * (0.03 if moment == "anywhere" else 0.003),
        pause=generator.uniform(0.5, 1.2) * recipe.timeout,
    )


def recovery_seconds(recipe: Recipe) -> float:
    """How long a survivor may take to close: a wait may begin as late as another ends, and a goodbye has its own."""
    return 3 * recipe.timeout + SLACK_SECONDS


def inflict(recipe: Recipe, fault: Fault, board: np.ndarray, ended: Callable[[], bool]) -> Strike | None:
    """None if the victim had closed first. `ended` is whether the ranks have returned, which they do by a deadline."""
    victim = board[fault.victim]

    def reached(condition: Callable[[], object], pause: float = 0.001) -> bool:
        wait_until(lambda: condition() or victim["closed_at"] or ended(), float("inf"), pause)
        return not (victim["closed_at"] or ended())

    if not reached(lambda: board["pid"].all() and victim["steps_begun"] > fault.step):
        return None
    victim["hold"] = fault.moment == "between steps"
    if fault.moment == "in a call":
        reached(lambda: victim["in_call"], 0.0001)
    time.sleep(fault.delay)
    field = {"in a call": "in_call", "anywhere": "pid", "between steps": "held"}[fault.moment]
    if not reached(lambda: victim[field], 0.0001):
        return None

    pid, at = int(victim["pid"]), time.monotonic()
    os.kill(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
    victim["hold"] = False
    try:
        patience = fault.pause if fault.kind == "pause" else recovery_seconds(recipe)
        wait_until(lambda: np.delete(board["closed_at"], fault.victim).all() or ended(), patience, 0.01)
        return Strike(at, bool(victim["in_call"]))
    finally:
        if fault.kind != "kill" and not ended():
            os.kill(pid, signal.SIGCONT)


def blamed(error: str) -> int | None:
    match = re.search(r"(?:waiting for|link to) rank (\d+)", error)
    return int(match[1]) if match else None


class Verdicts:
    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self.in_calls = self.errors = self.finishers = self.misleading_faults = 0
        self.wrong_blames: list[str] = []
        self.slowest_error = self.slowest_close = 0.0

    def judge(self, recipe: Recipe, episode: Episode, fault: Fault, strike: Strike, board: np.ndarray) -> None:
        wrong = []
        for rank, record in enumerate(board):
            error = record["error"].decode()
            assert not error or record["failed_at"] > strike.at, f"rank {rank} failed before the fault: {error}"
            if rank == fault.victim:
                continue
            took = record["closed_at"] - strike.at
            assert record["closed_at"], f"rank {rank} never closed"
            assert took < recovery_seconds(recipe), f"rank {rank} closed only {took:.1f} s after the fault"
            self.slowest_close = max(self.slowest_close, took)
            assert not record["masked"] & ~(1 << fault.victim), f"rank {rank} masked a live one: {record['masked']:b}"
            if not error:
                self.finishers += 1
                continue
            self.errors += 1
            self.slowest_error = max(self.slowest_error, record["failed_at"] - strike.at)
            if blamed(error) != fault.victim:
                wrong.append(error.partition(". This exchange")[0])
        self.kinds[fault.kind] += 1
        self.in_calls += strike.in_call
        self.misleading_faults += bool(wrong)
        cluster, nodes = episode.cluster, episode.cluster.nodes(episode.ranks)
        where = f"nodes {nodes}, {cluster.mode}, {cluster.link}" if max(nodes) else f"one node of {episode.ranks}"
        self.wrong_blames += [f"{episode.name}, {where}, {fault.kind} of rank {fault.victim}: {each}" for each in wrong]

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.kinds.total()} faults, {self.in_calls} in a call: {dict(sorted(self.kinds.items()))}",
                f"{self.finishers} survivors finished, and {self.errors} raised within {self.slowest_error:.1f} s; "
                f"all had closed within {self.slowest_close:.1f} s",
                f"{self.errors - len(self.wrong_blames)} errors named the failed rank, and {len(self.wrong_blames)} "
                f"another, after {self.misleading_faults} of the faults",
                *(f"  {each}" for each in self.wrong_blames),
            ]
        )

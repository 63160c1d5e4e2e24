"""How every benchmark is timed: whole calls, the slowest rank of each sample, the median of the samples."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from expertway.launch import Rank

Result = TypeVar("Result")

SAMPLES = 7
CALLS = 10
REPLAYS = 10


def median_of_slowest(samples_by_rank: list[list[float]]) -> float:
    return float(statistics.median(map(max, zip(*samples_by_rank, strict=True))))


def settle(rank: Rank) -> None:
    """Waits until all ranks are idle, so that no rank's other work runs beside a peer's waiting kernel."""
    if rank.device.type == "cuda":
        torch.cuda.synchronize()
    dist.barrier(rank.group)


def sample_us(rank: Rank, run: Callable[[], object], repeats: int = 1) -> float:
    """Microseconds per `run`. An untimed one goes first, which lines the ranks up better than a barrier can."""
    settle(rank)
    run()
    if rank.device.type == "cpu":
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - began) * 1e6 / repeats
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]  # type: ignore[no-untyped-call]
    events[0].record()
    for _ in range(repeats):
        run()
    events[1].record()
    events[1].synchronize()
    return float(events[0].elapsed_time(events[1])) * 1e3 / repeats


def time_calls(rank: Rank, call: Callable[[], Result], graphed: bool) -> tuple[list[float], Result]:
    """This rank's samples in microseconds per call, and the last call's result so that it can be checked."""

    def calls() -> Result:
        for _ in range(CALLS - 1):
            call()
        return call()

    if not graphed:
        return [sample_us(rank, calls) / CALLS for _ in range(SAMPLES)], call()
    settle(rank)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = calls()
    return [sample_us(rank, graph.replay, REPLAYS) / CALLS for _ in range(SAMPLES)], result

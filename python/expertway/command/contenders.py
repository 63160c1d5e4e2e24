"""What `bench` runs on every rank, for each library."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from expertway.benchmark.all_to_all import AllToAllWorkload
from expertway.benchmark.deep_ep_workloads import UnavailableError, counterpart, real_deep_ep
from expertway.benchmark.exchange_workload import ExchangeWorkload, exchange_for
from expertway.benchmark.workload import Case, Mode, Workload, WrongResultError
from expertway.command.probes import Attempt, attempting, attempting_apart, wiring_of
from expertway.launch import Rank


class DeepEp(TypedDict, total=False):
    """Either the first two, or the last."""

    version: str
    api: str
    unavailable: str


@contextmanager
def _data_group(rank: Rank, shared_gpus: bool) -> Iterator[Any]:
    """NCCL refuses ranks that share a GPU. After an error its group is left, since ending it could hang."""
    if rank.device.type == "cpu" or shared_gpus:
        yield rank.group
        return
    group: Any = dist.new_group(backend="nccl")
    dist.all_reduce(torch.zeros(1, device=rank.device), group=group)  # DeepEP takes over a connected group.
    yield group
    dist.destroy_process_group(group)


def _measure(workload: Workload[Any], attempt: Attempt) -> None:
    attempt["samples"], attempt["graphed"] = workload.measure(), workload.graphed


def time_expertway(rank: Rank, case: Case, timeout: float) -> Attempt:
    with attempting_apart(rank, timeout) as (attempt, rank), exchange_for(rank, case, timeout=timeout) as exchange:
        attempt["wiring"] = wiring_of(exchange)
        _measure(ExchangeWorkload(rank, case, exchange), attempt)
    return attempt


def time_all_to_all(rank: Rank, case: Case, shared_gpus: bool) -> Attempt:
    with attempting(WrongResultError) as attempt, _data_group(rank, shared_gpus) as group:
        _measure(AllToAllWorkload(rank, case, group), attempt)
    return attempt


def find_deep_ep(_rank: Rank, mode: Mode) -> DeepEp:
    try:
        deep_ep = real_deep_ep()
        return {"version": getattr(deep_ep, "__version__", "1"), "api": counterpart(deep_ep, mode).api}
    except UnavailableError as error:
        return {"unavailable": str(error)}


def time_deep_ep(rank: Rank, case: Case, shared_gpus: bool) -> Attempt:
    deep_ep = real_deep_ep()
    with attempting(WrongResultError) as attempt, _data_group(rank, shared_gpus) as group:
        workload = counterpart(deep_ep, case.mode)(rank, case, deep_ep, group)
        _measure(workload, attempt)
        workload.buffer.destroy()
    return attempt

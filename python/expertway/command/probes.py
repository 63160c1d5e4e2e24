"""What the doctor tries on every rank. The library's errors are results here, since they are what it looks for."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

import expertway
from expertway import _native
from expertway.benchmark.exchange_workload import ExchangeWorkload, exchange_for
from expertway.benchmark.timing import time_calls
from expertway.benchmark.workload import DECODE_TOKENS, Case, WrongResultError, require_everywhere
from expertway.launch import Rank

PROVIDERS = ("cxi", "efa", "verbs", "tcp")  # In the library's order of preference.
ROW_BYTES = 8192
BANDWIDTH_ROWS = {"cpu": 256, "cuda": 4096}
_SMALL_WINDOW = 2 << 20


class Failure(TypedDict):
    kind: str
    message: str


class Wiring(TypedDict):
    """What an exchange chose on one rank."""

    nodes: list[int]
    mode: str
    sms: int
    debug: bool
    window_bytes: int
    network_bytes: int
    transport: dict[str, Any] | None


class Attempt(TypedDict):
    wiring: Wiring | None
    """None if the exchange could not be created."""
    failure: Failure | None
    samples: dict[str, list[float]]
    graphed: bool


class Settings(NamedTuple):
    timeout: float
    sms: int = 0


def wiring_of(exchange: expertway.Exchange) -> Wiring:
    return {
        "nodes": exchange.nodes,
        "mode": exchange.mode,
        "sms": exchange.sms,
        "debug": exchange.debug,
        "window_bytes": exchange.window_bytes,
        "network_bytes": exchange.network_bytes,
        "transport": exchange.transport._asdict() if exchange.transport else None,
    }


def wirings_in(attempts: list[Attempt]) -> list[Wiring]:
    return [each["wiring"] for each in attempts if each["wiring"]]


def link_of(wiring: Wiring) -> str:
    """The provider as EXPERTWAY_PROVIDER names it, or "mapped" within a node."""
    name: str = wiring["transport"]["provider"].split(";")[0] if wiring["transport"] else "mapped"
    return "tcp" if name == "net" else name


@contextmanager
def attempting(errors: type[Exception] | tuple[type[Exception], ...]) -> Iterator[Attempt]:
    attempt: Attempt = {"wiring": None, "failure": None, "samples": {}, "graphed": False}
    try:
        yield attempt
    except errors as error:
        attempt["failure"] = {"kind": type(error).__name__, "message": str(error)}


@contextmanager
def attempting_apart(rank: Rank, timeout: float, parts: Sequence[Sequence[int]] = ()) -> Iterator[tuple[Attempt, Rank]]:
    """Gives the rank a new group, of its part or else of all, which an error on some ranks alone may leave broken."""
    listed = [list(part) for part in parts or [range(rank.size)]]
    group: Any = dist.new_subgroups_by_enumeration(listed, timedelta(seconds=2 * timeout), "gloo")[0]
    with attempting((RuntimeError, WrongResultError)) as attempt:
        yield attempt, Rank(group, group.rank(), group.size(), rank.device)
    dist.destroy_process_group(group)


def try_round_trips(rank: Rank, settings: Settings) -> Attempt:
    """A small batch with static sizes and a larger one with exact sizes, which take different kernels."""
    small = Case("slabs", rank.size, settings.sms, tokens=8, hidden=1024, experts=4 * rank.size, topk=4)
    with attempting_apart(rank, settings.timeout) as (attempt, rank):
        for case in (small, replace(small, mode="grouped", tokens=2 * DECODE_TOKENS)):
            with exchange_for(rank, case, timeout=settings.timeout) as exchange:
                attempt["wiring"] = wiring_of(exchange)
                ExchangeWorkload(rank, case, exchange).check()
    return attempt


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def lacks_device(rank: Rank, provider: str) -> bool:
    try:
        with _variables(EXPERTWAY_PROVIDER=provider):
            return not _native.has_network_device()
    except expertway.Error:
        return False  # `try_provider` meets the same error, and reports it.


def try_provider(rank: Rank, settings: Settings, provider: str, nodes: list[int]) -> Attempt:
    """Connects the given nodes and makes no call, so no kernel runs."""
    variables = _variables(EXPERTWAY_PROVIDER=provider, EXPERTWAY_NODE=str(nodes[rank.rank]))
    config: dict[str, Any] = {"device": rank.device, "timeout": settings.timeout, "window_bytes": _SMALL_WINDOW}
    with attempting(expertway.Error) as attempt, variables, expertway.Exchange(rank.group, **config) as exchange:
        attempt["wiring"] = wiring_of(exchange)
    return attempt


def rounds_of_pairs(ranks: int) -> list[list[tuple[int, int]]]:
    """Every pair once, and no rank twice in a round."""
    circle = ranks - 1 + ranks % 2
    rounds = []
    for turn in range(circle):
        # The rank that would meet itself meets the one outside the circle, if there is one.
        partners = [(rank, circle if (other := (turn - rank) % circle) == rank else other) for rank in range(circle)]
        rounds.append([(rank, other) for rank, other in partners if rank < other < ranks])
    return [pairs for pairs in rounds if pairs]


def try_pairs(rank: Rank, settings: Settings, pairs: list[tuple[int, int]]) -> Attempt:
    """Each pair has an exchange of its own, so that no third rank is part of its times or its failure."""
    idle = [(each,) for each in range(rank.size) if not any(each in pair for pair in pairs)]
    config: dict[str, Any] = {"device": rank.device, "timeout": settings.timeout, "sms": settings.sms}
    with attempting_apart(rank, settings.timeout, [*pairs, *idle]) as (attempt, pair):
        if pair.size == 2:
            with expertway.Exchange(pair.group, experts=2, **config) as exchange:
                attempt["wiring"] = wiring_of(exchange)
                for name, rows in (("latency_us", 1), ("bulk_us", BANDWIDTH_ROWS[rank.device.type])):
                    attempt["samples"][name] = _time_swap(pair, exchange, rows)
    return attempt


def _time_swap(pair: Rank, exchange: expertway.Exchange, rows: int) -> list[float]:
    """Both ranks dispatch all their rows to the other."""
    counting = torch.arange(rows * ROW_BYTES // 4, dtype=torch.int32, device=pair.device).view(rows, -1)
    x, expected = counting * 2 + pair.rank, counting * 2 + (1 - pair.rank)
    ids = torch.full((rows, 1), 1 - pair.rank, device=pair.device)
    out = torch.zeros_like(x)

    def swap() -> Tensor:
        return exchange.dispatch(x, ids, max_tokens=rows, out=out).x

    swap()
    exchange.synchronize()
    require_everywhere(pair, "" if torch.equal(out, expected) else f"{rows} rows from its partner arrived changed")
    samples = time_calls(pair, swap, graphed=pair.device.type == "cuda" and not exchange.debug)[0]
    exchange.synchronize()
    return samples

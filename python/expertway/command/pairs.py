"""The doctor's figures for each pair of ranks."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypedDict

from expertway.benchmark.timing import median_of_slowest
from expertway.command.findings import Finding, advice_for, first_failure
from expertway.command.outcome import counted, table
from expertway.command.probes import BANDWIDTH_ROWS, ROW_BYTES, Attempt, Failure, link_of

_SLOW_SHARE = 1 / 3  # Of the median bandwidth of the pairs with the same kind of link.
_MOST_LISTED = 28  # Those of 8 ranks.


class Pair(TypedDict):
    ranks: list[int]
    link: str | None
    """The provider, or "mapped". None if the two could not connect."""
    latency_us: float
    gigabytes_per_second: float
    """Each way. Both figures are zero after a failure."""
    failure: Failure | None


def summarise_pair(ranks: tuple[int, int], everyones: Sequence[Attempt], device_type: str) -> Pair:
    attempts = [everyones[rank] for rank in ranks]
    wiring, failure = attempts[0]["wiring"], first_failure(attempts)
    link = None if wiring is None else link_of(wiring)
    pair: Pair = {"ranks": list(ranks), "link": link, "latency_us": 0, "gigabytes_per_second": 0, "failure": failure}
    if failure is None:
        latency, bulk = (
            median_of_slowest([each["samples"][name] for each in attempts]) for name in attempts[0]["samples"]
        )
        pair["latency_us"], pair["gigabytes_per_second"] = latency, BANDWIDTH_ROWS[device_type] * ROW_BYTES / bulk / 1e3
    return pair


def _named(pairs: Sequence[Pair]) -> str:
    names = ["{} and {}".format(*pair["ranks"]) for pair in pairs]
    return "; ".join(names[:8] + [f"{len(names) - 8} more"] * (len(names) > 8))


def _by_link(pairs: Sequence[Pair]) -> dict[str | None, list[Pair]]:
    links = defaultdict(list)
    for pair in pairs:
        if not pair["failure"]:
            links[pair["link"]].append(pair)
    return links


def check_pairs(pairs: Sequence[Pair], known: Failure | None) -> Iterator[Finding]:
    failed = [pair for pair in pairs if pair["failure"]]
    if failed and all(pair["failure"] == known for pair in failed):
        yield Finding("pairs", "failed", f"The same error stops ranks {_named(failed)}.", "Correct that first.")
    elif failed and (failure := failed[0]["failure"]):
        detail = f"Failed: ranks {_named(failed)}. The first, counting its two ranks as 0 and 1: {failure['message']}"
        yield Finding("pairs", "failed", detail, advice_for(failure))
    elif pairs:
        yield Finding("pairs", "ok", f"Rows crossed unchanged in {counted(len(pairs), 'pair')} of ranks.")
    for link, alike in _by_link(pairs).items():
        usual = statistics.median(pair["gigabytes_per_second"] for pair in alike)
        if slow := [pair for pair in alike if pair["gigabytes_per_second"] < _SLOW_SHARE * usual]:
            detail = f"Far below the usual {usual:.3g} GB/s for {link} pairs: ranks {_named(slow)}."
            advice = (
                "Look for other work on their devices, and compare their links in `nvidia-smi topo -m` or `ibstat`."
            )
            yield Finding("pairs", "warning", detail, advice)


def describe_pairs(pairs: Sequence[Pair], device_type: str) -> str:
    method = (
        f"Both ranks of a pair dispatch to each other: one row of {ROW_BYTES >> 10} KiB for latency, and "
        f"{BANDWIDTH_ROWS[device_type] * ROW_BYTES >> 20} MiB for bandwidth.\nSeveral pairs run at once."
    )
    listed = sorted(pairs, key=lambda pair: pair["ranks"])
    if len(pairs) > _MOST_LISTED:
        method += " These are the slowest, median and fastest of each link; --json has all."
        by_speed = [sorted(alike, key=lambda pair: pair["gigabytes_per_second"]) for alike in _by_link(pairs).values()]
        listed = [alike[index] for alike in by_speed for index in sorted({0, len(alike) // 2, len(alike) - 1})]
    rows = [
        [_named([pair]), pair["link"] or "none"]
        + (["failed"] * 2 if pair["failure"] else [f"{pair['latency_us']:.1f}", f"{pair['gigabytes_per_second']:.2f}"])
        for pair in listed
    ]
    return f"{table(['Ranks', 'Link', 'Latency us', 'GB/s each way'], rows, left=2)}\n\n{method}"

"""Checks, then times, dispatch and weighted combine of BF16 rows, beside a gloo baseline.

A CPU rank has one thread. Sizes are exact and the experts are the identity. Both sides reuse their buffers, and their
samples alternate so that both meet the same machine load. Times are milliseconds: slowest rank, median.
With --nodes, the ranks are divided among that many nodes, between which Expertway uses loopback tcp as gloo does.
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import expertway
from expertway.benchmark.all_to_all import AllToAll
from expertway.benchmark.timing import SAMPLES, median_of_slowest, sample_us
from expertway.benchmark.workload import Case, make_inputs, require_close
from expertway.launch import LocalRanks, Rank

TOKENS_PER_SAMPLE = 2048


def measure(rank: Rank, case: Case, nodes: int, carry_on: bool) -> dict[str, list[float]]:
    os.environ.update(EXPERTWAY_NODE=str(rank.rank * nodes // rank.size), EXPERTWAY_PROVIDER="tcp")
    x, ids, weights = make_inputs(rank, case)
    weights = (
        weights * torch.linspace(1, 2, case.tokens, device=rank.device)[:, None]
    )  # Sums other than 1, for the check to see.
    baseline = AllToAll(rank, case)
    rows, out = x.new_empty(rank.size * case.topk * case.tokens, case.hidden), torch.empty_like(x)
    with expertway.Exchange(
        rank.group, experts=case.experts, device=rank.device, sms=case.sms, carry_on=carry_on
    ) as exchange:

        def round_trip() -> Tensor:
            batch = exchange.dispatch(x, ids, weights, exact=True, out=rows)
            return exchange.combine(batch.x, batch, out=out)

        trips: dict[str, Callable[[], Tensor]] = {
            "expertway_ms": round_trip,
            "gloo_ms": partial(baseline.round_trip, x, ids, weights, chunked=False),
            "chunked_gloo_ms": partial(baseline.round_trip, x, ids, weights, chunked=True),
        }
        for name, trip in trips.items():
            require_close(rank, name, trip(), x * weights.sum(1, keepdim=True))
        samples: dict[str, list[float]] = {name: [] for name in trips}
        for _ in range(SAMPLES):
            for name, trip in trips.items():
                samples[name].append(sample_us(rank, trip, max(1, TOKENS_PER_SAMPLE // case.tokens)) / 1e3)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 4096], help="per rank")
    defaults = {"ranks": 2, "hidden": Case.hidden, "experts": Case.experts, "topk": Case.topk}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--nodes", type=int, default=1, help="default: 1")
    parser.add_argument("--carry-on", action="store_true", help="time an exchange that can mask failed ranks")
    parser.add_argument("--json", action="store_true", help="print one JSON object per case")
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in defaults}
    for name, value in {**shape, "tokens": min(args.tokens), "nodes": args.nodes}.items():
        if value < 1:
            parser.error(f"--{name} is {value}; expected at least 1")
    if args.experts % args.ranks:
        parser.error(f"the baseline needs --experts ({args.experts}) to be a multiple of --ranks ({args.ranks})")
    sms = 1 if args.device == "cpu" else Case.sms
    with LocalRanks(args.ranks, args.device) as ranks:
        for tokens in args.tokens:
            samples = ranks.run(measure, Case("grouped", sms=sms, tokens=tokens, **shape), args.nodes, args.carry_on)
            times = {name: round(median_of_slowest([each[name] for each in samples]), 3) for name in samples[0]}
            ours, theirs, chunked = times.values()
            if args.json:
                print(json.dumps({"tokens": tokens, **shape, **times, "ratio": theirs / ours}), flush=True)
            else:
                gloo = f"gloo {theirs:8.2f} ms, {theirs / ours:.2f}x; chunked {chunked:8.2f} ms, {chunked / ours:.2f}x"
                print(f"{tokens:>6} tokens: {ours:8.2f} ms; {gloo}", flush=True)


if __name__ == "__main__":
    main()

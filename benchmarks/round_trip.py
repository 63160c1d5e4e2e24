"""Checks, then times, dispatch and combine through the Python interface.

With no shape flags it runs every case that has a DeepEP baseline. With any, it runs every combination of the given
values. Times are microseconds: whole calls, slowest rank, median. Ranks take the visible GPUs in turn.
"""

import argparse
import itertools
import json
from dataclasses import asdict, fields
from typing import Any, get_args

import torch

import expertway
from baselines import BASELINES
from expertway.benchmark.exchange_workload import ExchangeWorkload, exchange_for
from expertway.benchmark.formats import SCALE_GROUP
from expertway.benchmark.timing import median_of_slowest
from expertway.benchmark.workload import Case, Mode
from expertway.launch import LocalRanks, Rank

SHAPE_FIELDS = [field for field in fields(Case) if field.name != "fp8"]
COLUMNS = "{:<11} {:<6} {:<7} {:>7} {:>6} {:>6} {:>7} {:>4} {:>4} {:>8} {:>10} {:>8} {:>9}  {}"
HEADINGS = (
    "mode",
    "format",
    "combine",
    "ranks",
    "tokens",
    "hidden",
    "experts",
    "topk",
    "skew",
    "dispatch",
    "round trip",
    "eager",
    "window MB",
)


def measure(rank: Rank, case: Case, config: dict[str, Any]) -> tuple[dict[str, list[float]], int]:
    """This rank's samples, and the size of its window."""
    with exchange_for(rank, case, **config) as exchange:
        return ExchangeWorkload(rank, case, exchange).measure(), exchange.window_bytes


def run_case(ranks: LocalRanks, case: Case, args: argparse.Namespace) -> dict[str, Any]:
    config = {"timeout": args.timeout, "window_bytes": args.window_bytes, "statistics": args.statistics}
    samples, window_bytes = zip(*ranks.run(measure, case, config, ranks=case.ranks), strict=True)
    times = {name: round(median_of_slowest([each[name] for each in samples]), 1) for name in samples[0]}
    deep_ep = [
        {"api": each.api, "round_trip_us": each.round_trip_us, "ratio": each.round_trip_us / times["round_trip_us"]}
        for each in BASELINES
        if each.case == case and args.device == "cuda"
    ]
    return {**asdict(case), **times, "window_bytes": window_bytes[0], "deep_ep": deep_ep}


def format_row(row: dict[str, Any]) -> str:
    shape = (row[name] for name in ("tokens", "hidden", "experts", "topk", "skew"))
    times = (row[name] for name in ("dispatch_us", "round_trip_us", "eager_round_trip_us"))
    deep_ep = ", ".join(f"{each['ratio']:.2f}x {each['api']} ({each['round_trip_us']})" for each in row["deep_ep"])
    window = f"{row['window_bytes'] / 1e6:.1f}"
    return COLUMNS.format(
        row["mode"], row["format"], row["combine"], f"{row['ranks']}x{row['sms']}", *shape, *times, window, deep_ep
    )


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__)
    shape = parser.add_argument_group("shape flags")
    shape.add_argument("--mode", nargs="+", choices=get_args(Mode), help="default: all")
    for field in SHAPE_FIELDS[1:]:
        kind: dict[str, Any] = {"choices": choices} if (choices := get_args(field.type)) else {"type": field.type}
        shape.add_argument(f"--{field.name}", nargs="+", help=f"default: {field.default}", **kind)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on the CPU, SMs are threads")
    parser.add_argument("--window-bytes", type=int, default=expertway.DEFAULT_WINDOW_BYTES)
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds that a wait for a peer may last")
    parser.add_argument("--statistics", action="store_true", help="keep statistics, to see what they cost")
    parser.add_argument("--json", action="store_true", help="print one JSON object per case")
    args = parser.parse_args()
    if args.device == "cuda" and torch.cuda.device_count() == 0:
        parser.error("PyTorch sees no GPU; use beside_gloo.py, or --device cpu")
    given = {field.name: values for field in SHAPE_FIELDS if (values := getattr(args, field.name))}
    if not given:
        return args, list(dict.fromkeys(each.case for each in BASELINES))
    for name, values in given.items():
        if isinstance(values[0], int) and min(values) < 1:
            parser.error(f"--{name} is {min(values)}; expected at least 1")
    for hidden in given.get("hidden", ()):
        if hidden % SCALE_GROUP:
            parser.error(f"--hidden is {hidden}; this benchmark's FP8 rows need a multiple of {SCALE_GROUP}")
    given = {"mode": get_args(Mode), **given}
    return args, [Case(**dict(zip(given, values, strict=True))) for values in itertools.product(*given.values())]


def main() -> None:
    args, cases = parse_arguments()
    with LocalRanks(max(case.ranks for case in cases), args.device, grace=args.timeout + 1) as ranks:
        device = ranks.run(describe_device, ranks=1)[0]
        if not args.json:
            print(f"{device}. Microseconds; ranks are ranks x SMs; DeepEP's figures are from one shared H200.")
            print(COLUMNS.format(*HEADINGS, "against DeepEP"))
        for case in cases:
            row = run_case(ranks, case, args)
            print(json.dumps({"device": device, **row}) if args.json else format_row(row), flush=True)


def describe_device(rank: Rank) -> str:
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if rank.device.type == "cuda" else "CPU"


if __name__ == "__main__":
    main()

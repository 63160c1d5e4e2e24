"""Checks, then times, a whole MoE layer beside the same router and experts on torch.distributed's all-to-all.

Samples of the two alternate, so that both meet the same machine load. Times are milliseconds: slowest rank, median.
The spread is the range of the samples over their median. GPUs use BF16, and NCCL if each has one rank. Otherwise
the baseline uses gloo, which goes through the host. The CPU uses FP32, with one thread per rank.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import expertway
import expertway.nn
from all_to_all_experts import all_to_all_experts
from expertway.benchmark.timing import SAMPLES, median_of_slowest, sample_us
from expertway.launch import LocalRanks, Rank

SHAPE = {"hidden": 1024, "width": 256, "experts": 16, "topk": 4}
TOKENS_PER_SAMPLE = 512
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


def measure(rank: Rank, tokens: int, shape: dict[str, int]) -> dict[str, list[float]]:
    on_gpu = rank.device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    group: Any = dist.new_group(backend="nccl") if on_gpu and rank.size <= torch.cuda.device_count() else rank.group
    with expertway.Exchange(rank.group, device=rank.device, sms=None if on_gpu else 1) as exchange:
        torch.manual_seed(0)
        layer = expertway.nn.MoE(exchange, dtype=dtype, **shape)  # type: ignore[arg-type]
        torch.manual_seed(1 + rank.rank)
        x = torch.randn(tokens, shape["hidden"], device=rank.device, dtype=dtype, requires_grad=True)
        upstream = torch.randn_like(x)

        def baseline(x: Tensor) -> Tensor:
            return all_to_all_experts(layer.experts, group, x, *layer.route(x))

        @torch.no_grad()
        def forward(side: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
            return (side(x),)

        def training(side: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
            return torch.autograd.grad(side(x), [x, *layer.parameters()], upstream)

        runs: dict[str, Callable[[], object]] = {}
        for name, step in {"forward": forward, "training": training}.items():
            for ours, theirs in zip(step(layer), step(baseline), strict=True):
                if not (error := (ours - theirs).float().norm() / theirs.float().norm()) <= TOLERANCE[dtype]:
                    raise AssertionError(f"{name}: the two layers differ by {error:.3g}")
            runs |= {f"{name}_expertway": partial(step, layer), f"{name}_all_to_all": partial(step, baseline)}
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(SAMPLES):
            for name, run in runs.items():
                samples[name].append(sample_us(rank, run, min(10, max(1, TOKENS_PER_SAMPLE // tokens))) / 1e3)
    return samples


def summarise(samples: list[dict[str, list[float]]], step: str) -> dict[str, float]:
    row = {}
    for side in ("expertway", "all_to_all"):
        by_rank = [each[f"{step}_{side}"] for each in samples]
        slowest = list(map(max, zip(*by_rank, strict=True)))
        row[f"{side}_ms"] = median_of_slowest(by_rank)
        row[f"{side}_spread"] = (max(slowest) - min(slowest)) / row[f"{side}_ms"]
    return row | {"ratio": row["all_to_all_ms"] / row["expertway_ms"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 1024], help="per rank")
    for name, default in {"ranks": 2, **SHAPE}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in SHAPE}
    for name, value in {**shape, "ranks": args.ranks, "tokens": min(args.tokens)}.items():
        if value < 1:
            parser.error(f"--{name} is {value}; expected at least 1")
    if args.experts % args.ranks:
        parser.error(f"the baseline needs --experts ({args.experts}) to be a multiple of --ranks ({args.ranks})")
    with LocalRanks(args.ranks, args.device) as ranks:
        for tokens in args.tokens:
            samples = ranks.run(measure, tokens, shape)
            for step in ("forward", "training"):
                row = summarise(samples, step)
                text = (
                    "{tokens:>6} tokens, {step:<8}: {expertway_ms:8.2f} ms (spread {expertway_spread:4.0%}); "
                    "all-to-all {all_to_all_ms:8.2f} ms (spread {all_to_all_spread:4.0%}), {ratio:.2f}x"
                )
                fields = {"tokens": tokens, "step": step, **shape, **row}
                print(json.dumps(fields) if args.json else text.format_map(fields), flush=True)


if __name__ == "__main__":
    main()

"""Looks for slow corners: varies one thing at a time, and lists round trips by their ratio to a floor, worst first.

The floor is the time of two barriers and of a plain copy, made by all ranks at once, that reads and writes as many
bytes as the busiest rank's inputs and outputs have. Times are microseconds: whole calls, slowest rank, median.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

import torch
import torch.distributed as dist

import expertway
from expertway.benchmark.exchange_workload import ExchangeWorkload, exchange_for
from expertway.benchmark.formats import SCALE_GROUP
from expertway.benchmark.timing import median_of_slowest, time_calls
from expertway.benchmark.workload import Case, Mode
from expertway.command.models import PRESETS
from expertway.launch import LocalRanks, Rank

MODELS = ("qwen3-235b-a22b", "qwen3-30b-a3b", "kimi-k2", "gpt-oss-120b", "mixtral-8x7b")
GPU_SMS = 128  # That all ranks share.


class Corner(NamedTuple):
    change: str
    case: Case
    nodes: int = 1


def corners(centre: Case, on_gpu: bool) -> Iterator[Corner]:
    for mode in get_args(Mode):
        if centre.decode or not mode.startswith("slabs"):
            yield Corner(mode, replace(centre, mode=mode))
    for model in (PRESETS[name] for name in MODELS):
        hidden = -(-model.hidden // SCALE_GROUP) * SCALE_GROUP
        yield Corner(model.name, replace(centre, hidden=hidden, experts=model.experts, topk=model.topk))
    yield Corner("short rows", replace(centre, hidden=384, experts=60, topk=3))
    yield Corner("top-32", replace(centre, hidden=1024, experts=1000, topk=32))
    for skew in (1, 8):
        yield Corner(f"skew {skew}", replace(centre, skew=skew))
    yield Corner("bf16", replace(centre, fp8=False))
    yield Corner("mxfp8", replace(centre, format="mxfp8"))
    yield Corner("nvfp4", replace(centre, format="nvfp4"))
    yield Corner("fp8 combine", replace(centre, combine="fp8"))
    yield Corner("two nodes", centre, 2)
    for ranks in (1, 2, 8, 16) if on_gpu else (1,):
        yield Corner(f"{ranks} ranks", replace(centre, ranks=ranks, sms=min(centre.sms, GPU_SMS // ranks)))
    for sms in (4, 8, 16, 64) if on_gpu else ():
        yield Corner(f"2 ranks of {sms} SMs", replace(centre, ranks=2, sms=sms))


def least_bytes(workload: ExchangeWorkload) -> int:
    """Collective. What the busiest rank must read and write."""
    case, batch = workload.case, workload.dispatch()
    workload.synchronize()
    rows = int(expertway.source_ends(batch.routing)[-1] if case.mode == "compact" else batch.counts.sum())
    row_bytes = batch.x.shape[-1] * batch.x.itemsize
    most = torch.tensor(workload.x.nbytes + rows * row_bytes + (rows + case.tokens) * case.hidden * 2)
    dist.all_reduce(most, dist.ReduceOp.MAX, workload.rank.group)
    return int(most)


def measure(rank: Rank, corner: Corner) -> list[list[float]]:
    """This rank's samples of the round trip, the copy and a barrier."""
    os.environ.update(EXPERTWAY_NODE=str(rank.rank * corner.nodes // rank.size), EXPERTWAY_PROVIDER="tcp")
    with exchange_for(rank, corner.case) as exchange:
        workload = ExchangeWorkload(rank, corner.case, exchange)
        workload.check()
        source = torch.ones(least_bytes(workload) // 2, dtype=torch.uint8, device=rank.device)
        target = torch.zeros_like(source)
        calls = (workload.round_trip, lambda: target.copy_(source), exchange.barrier)
        samples = [time_calls(rank, call, workload.graphed)[0] for call in calls]
        workload.synchronize()
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 512, 4096], help="default: 1 32 512 4096")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="default: cuda")
    parser.add_argument("--only", nargs="+", metavar="CHANGE", help="as the table names them")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and torch.cuda.device_count() == 0:
        parser.error("PyTorch sees no GPU; use --device cpu")
    if min(args.tokens) < 1:
        parser.error(f"--tokens is {min(args.tokens)}; expected at least 1")
    centres = [Case("slabs", tokens=tokens) if on_gpu else Case("slabs", 2, 1, tokens) for tokens in args.tokens]
    chosen = [
        each
        for centre in centres
        for each in corners(centre if centre.decode else replace(centre, mode="grouped"), on_gpu)
    ]
    changes = list(dict.fromkeys(each.change for each in chosen))
    for change in set(args.only or ()) - set(changes):
        parser.error(f"--only is {change!r}; expected some of {changes}")
    chosen = [each for each in chosen if each.change in (args.only or changes)]

    rows = []
    with LocalRanks(max(each.case.ranks for each in chosen), args.device) as ranks:
        for corner in chosen:
            samples = ranks.run(measure, corner, ranks=corner.case.ranks)
            trip, copy, barrier = (median_of_slowest(list(by_rank)) for by_rank in zip(*samples, strict=True))
            floor = copy + 2 * barrier
            rows.append((trip / floor, f"{corner.change:<20} {corner.case.tokens:>6} {trip:>10.1f} {floor:>10.1f}"))
    print(f"{'change':<20} {'tokens':>6} {'round trip':>10} {'floor':>10} {'ratio':>6}")
    for ratio, row in sorted(rows, reverse=True):
        print(f"{row} {ratio:>6.2f}")


if __name__ == "__main__":
    main()

"""Checks, then times, dispatch + a grouped matrix product + combine, with and without signals. Needs a GPU and Triton.

Times are microseconds in a CUDA graph: slowest rank, median. They include the zeroing of the signals. Each rank has an
equal share of its GPU's SMs. With signals the exchange gets `--sms` of them and the product the rest, so that all
kernels that wait are resident together. The first row gives each kernel the whole share in turn.
"""

import argparse
import json
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import expertway
from expertway.benchmark.timing import median_of_slowest, settle, time_calls
from expertway.launch import LocalRanks, Rank
from grouped_product import TILE, multiply

DEFAULTS = {"ranks": 4, "tokens": 512, "hidden": 2048, "experts": 32, "topk": 8, "sms": 8}
TOLERANCE = 1e-2
TIMEOUT = 5.0


class Schedule(NamedTuple):
    divides_sms: bool = True
    dispatch_signals: bool = False
    combine_signals: bool = False


SCHEDULES = {
    "no signals, all SMs in turn": Schedule(divides_sms=False),
    "no signals": Schedule(),
    "dispatch signals": Schedule(dispatch_signals=True),
    "combine signals": Schedule(combine_signals=True),
    "both": Schedule(dispatch_signals=True, combine_signals=True),
}


class Layer:
    def __init__(self, rank: Rank, exchange: expertway.Exchange, args: argparse.Namespace) -> None:
        self.exchange, self.sms, self.side = exchange, args.sms, torch.cuda.Stream()  # type: ignore[no-untyped-call]
        held, rows = exchange.local_experts(), rank.size * args.tokens * args.topk
        with rank.device:
            torch.manual_seed(0)
            self.all_matrices = torch.randn(args.experts, args.hidden, args.hidden, dtype=torch.bfloat16)
            self.matrices = self.all_matrices.mul_(args.hidden**-0.5)[held.start : held.stop]
            torch.manual_seed(1 + rank.rank)
            self.x = torch.randn(args.tokens, args.hidden, dtype=torch.bfloat16)
            self.weights, self.ids = torch.rand(args.tokens, args.experts).topk(args.topk)
            self.rows, self.y = torch.empty(2, rows, args.hidden, dtype=torch.bfloat16)
            # One tensor, so that one kernel zeroes both. Triton would compile again for an unaligned start.
            blocks, gap = -(-rows // TILE), -(-len(held) // 32) * 32
            self.counters = torch.zeros(gap + len(held) * blocks, dtype=torch.int32)
        self.arrived, self.finished = self.counters[: len(held)], self.counters[gap:].view(len(held), blocks)
        # Compiles and loads the product now: its first launch could wait for a kernel that is waiting for it.
        multiply(self.rows, self.arrived, self.arrived, self.matrices, self.y, 1)

    def expected(self) -> Tensor:
        gates = self.weights.new_zeros(len(self.x), len(self.all_matrices)).scatter_(1, self.ids, self.weights)
        out = torch.zeros_like(self.x, dtype=torch.float32)
        for expert, matrix in enumerate(self.all_matrices):
            out += gates[:, expert, None] * (self.x @ matrix.T)
        return out

    def run(self, schedule: Schedule) -> Tensor:
        share, main = self.exchange.max_sms, torch.cuda.current_stream()
        sms, product_sms = (self.sms, share - self.sms) if schedule.divides_sms else (share, share)
        arrived = self.arrived if schedule.dispatch_signals else None
        finished = self.finished if schedule.combine_signals else None
        overlaps = schedule.dispatch_signals or schedule.combine_signals
        side = self.side if overlaps else main
        if overlaps:
            self.counters.zero_()
        if schedule.dispatch_signals:
            side.wait_stream(main)
        batch = self.exchange.dispatch(self.x, self.ids, self.weights, out=self.rows, sms=sms, signals=arrived)
        if overlaps and not schedule.dispatch_signals:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            multiply(batch.x, batch.counts, batch.offsets, self.matrices, self.y, product_sms, arrived, finished)
        if finished is None:
            if overlaps:
                main.wait_stream(side)
            return self.exchange.combine(self.y, batch, sms=sms)
        tiles = self.y.shape[1] // TILE
        out = self.exchange.combine(self.y, batch, sms=sms, signals=finished, signal_value=tiles, signal_rows=TILE)
        main.wait_stream(side)
        return out


def measure(rank: Rank, args: argparse.Namespace) -> dict[str, list[float]]:
    config = {"experts": args.experts, "max_tokens": args.tokens, "timeout": TIMEOUT}
    with expertway.Exchange(rank.group, device=rank.device, **config) as exchange:
        if args.sms >= exchange.max_sms:
            raise ValueError(f"--sms is {args.sms}, which leaves the product none of a rank's {exchange.max_sms} SMs")
        layer, samples, outputs = Layer(rank, exchange, args), {}, {}
        expected = layer.expected()
        for name, schedule in SCHEDULES.items():
            layer.rows.fill_(torch.nan)  # So that a kernel that reads too early spoils the result.
            layer.y.fill_(torch.nan)
            settle(rank)
            outputs[name] = layer.run(schedule)
            exchange.synchronize()
            samples[name], replayed = time_calls(rank, partial(layer.run, schedule), graphed=True)
            exchange.synchronize()
            outputs[f"{name}, in a graph"] = replayed.clone()
    first = next(iter(outputs.values()))
    if not (error := (first - expected).norm() / expected.norm()) <= TOLERANCE:
        raise AssertionError(f"the layer differs from the reference by {error:.3g}")
    if wrong := [name for name, out in outputs.items() if not torch.equal(out, first)]:
        raise AssertionError(f"these give other bits than the first schedule: {wrong}")
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in DEFAULTS}
    for name, value in shape.items():
        if value < 1:
            parser.error(f"--{name} is {value}; expected at least 1")
    if args.hidden % TILE:
        parser.error(f"--hidden is {args.hidden}; expected a multiple of {TILE}")
    if args.experts < max(args.ranks, args.topk):
        parser.error(f"--experts is {args.experts}; expected at least --ranks and --topk")
    with LocalRanks(args.ranks, "cuda") as ranks:
        samples = ranks.run(measure, args)
    for name in SCHEDULES:
        time = median_of_slowest([each[name] for each in samples])
        print(json.dumps({"schedule": name, **shape, "us": time}) if args.json else f"{name:<28}{time:8.1f} us")


if __name__ == "__main__":
    main()

"""A mixture-of-experts layer whose experts are spread over several ranks, checked against one process.

python examples/moe_layer.py                        # starts its own ranks
torchrun --nproc-per-node 4 examples/moe_layer.py   # or lets torchrun start them
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import silu

import expertway
from expertway.launch import LocalRanks, Rank, use_device

STEPS = 10
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


class SwiGlu(nn.Module):
    def __init__(self, hidden: int, width: int, seed: int, device: torch.device) -> None:
        super().__init__()
        generator = torch.Generator(device).manual_seed(seed)
        self.gate_up = nn.Parameter(torch.randn(hidden, 2 * width, generator=generator, device=device) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(width, hidden, generator=generator, device=device) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = (x @ self.gate_up).chunk(2, dim=-1)
        return (silu(gate) * up) @ self.down


class MoeLayer(nn.Module):
    """The router and the given experts. Weights are seeded, so an expert is the same on whichever rank holds it."""

    def __init__(self, args: argparse.Namespace, experts: Iterable[int], device: torch.device) -> None:
        super().__init__()
        generator = torch.Generator(device).manual_seed(args.experts)
        router = torch.randn(args.hidden, args.experts, generator=generator, device=device) / args.hidden**0.5
        self.router = nn.Parameter(router)
        self.experts = nn.ModuleList(SwiGlu(args.hidden, args.width, expert, device) for expert in experts)
        self.topk = args.topk

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = (x @ self.router).float().topk(self.topk)
        return ids, logits.softmax(-1)

    def run_experts(self, batch: expertway.Batch) -> Tensor:
        y = torch.empty_like(batch.x)
        for expert, first, count in zip(self.experts, batch.offsets.tolist(), batch.counts.tolist(), strict=False):
            y[first : first + count] = expert(batch.x[first : first + count])
        return y

    def forward(self, x: Tensor, exchange: expertway.Exchange, clock: "Clock") -> Tensor:
        ids, weights = self.route(x)
        clock.lap("router")
        batch = exchange.dispatch(x, ids, weights)
        clock.lap("dispatch")
        y = self.run_experts(batch)
        clock.lap("experts")
        out = exchange.combine(y, batch)
        clock.lap("combine")
        return out

    def forward_alone(self, x: Tensor) -> Tensor:
        """The same layer without Expertway, for a process that holds every expert."""
        ids, weights = self.route(x)
        out = torch.zeros_like(x, dtype=torch.float32)
        for index, expert in enumerate(self.experts):
            token, column = (ids == index).nonzero(as_tuple=True)
            out.index_add_(0, token, expert(x[token]) * weights[token, column, None])
        return out


class Clock:
    """Times phases. Ranks begin each together, so that none is charged for a peer's previous phase."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.laps: dict[str, list[float]] = {}
        self.began = 0.0

    def lap(self, phase: str) -> None:
        if self.rank.device.type == "cuda":
            torch.cuda.synchronize()
        self.laps.setdefault(phase, []).append(time.perf_counter() - self.began)
        dist.barrier(self.rank.group)
        self.began = time.perf_counter()

    def slowest_ms(self, phase: str) -> float:
        slowest = torch.tensor(self.laps[phase])
        dist.all_reduce(slowest, dist.ReduceOp.MAX, self.rank.group)
        return float(statistics.median(slowest.tolist())) * 1e3


@torch.no_grad()
def run(rank: Rank, args: argparse.Namespace) -> None:
    # Few CPUs multiply BF16 matrices quickly.
    dtype = torch.bfloat16 if rank.device.type == "cuda" else torch.float32
    clock = Clock(rank)
    torch.manual_seed(args.experts + 1 + rank.rank)
    with expertway.Exchange(
        rank.group, experts=args.experts, topk=args.topk, hidden=args.hidden, device=rank.device
    ) as exchange:
        layer = MoeLayer(args, exchange.local_experts(), rank.device).to(dtype)
        for _ in range(STEPS):
            x = torch.randn(args.tokens, args.hidden, device=rank.device, dtype=dtype)
            clock.lap("input")
            out = layer(x, exchange, clock)
        exchange.synchronize()

    expected = MoeLayer(args, range(args.experts), rank.device).to(dtype).forward_alone(x)
    errors = (out.float() - expected).norm(dim=1) / expected.norm(dim=1)
    worst = errors.nan_to_num(torch.inf).max().cpu()
    dist.all_reduce(worst, dist.ReduceOp.MAX, rank.group)
    if worst > TOLERANCE[dtype]:
        raise AssertionError(f"the layer differs from one process's result: a token is off by {worst:.1e}")
    times = {phase: clock.slowest_ms(phase) for phase in ("router", "dispatch", "experts", "combine")}
    if rank.rank == 0:
        print(
            f"{rank.size} ranks on {rank.device.type}, {args.tokens} tokens each, hidden {args.hidden}, "
            f"top-{args.topk} of {args.experts} experts, {dtype}",
            *(f"  {phase:<9}{ms:8.3f} ms" for phase, ms in times.items()),
            f"Matches the one-process result: the worst token is off by {worst:.1e}.",
            sep="\n",
            flush=True,
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    has_gpu = expertway.built_with_cuda() and torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    ranks = 4 if has_gpu or (os.cpu_count() or 1) >= 4 else 2
    for name, default in {
        "ranks": ranks,
        "tokens": 128,
        "hidden": 1024,
        "width": 512,
        "experts": 32,
        "topk": 4,
    }.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if args.topk > args.experts:
        parser.error(f"--topk is {args.topk}, but there are only {args.experts} experts")
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        assert dist.group.WORLD is not None
        device = use_device(args.device, int(os.environ["LOCAL_RANK"]))
        run(Rank(dist.group.WORLD, dist.get_rank(), dist.get_world_size(), device), args)
        time.sleep(0.1)  # Older versions of torch deadlock here if a gloo thread is still freeing its last tensors.
        dist.destroy_process_group()
    else:
        with LocalRanks(args.ranks, args.device) as local:
            local.run(run, args)


if __name__ == "__main__":
    main()

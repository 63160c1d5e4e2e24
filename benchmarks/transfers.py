"""Checks, then times, pipelines, look-ups, collectives and replicas, beside a plain copy and torch.distributed on gloo.

Every rank makes each call at once, and a size is the bytes of its result: for a reduce-scatter, of the whole tensor.
A CPU rank has one thread. On a GPU our calls and the copy are replayed from a graph, and gloo goes through the host.
Times are microseconds: slowest rank, median.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import expertway
from expertway.benchmark.timing import median_of_slowest, settle, time_calls
from expertway.launch import LocalRanks, Rank
from expertway.transfers.peers import PeerOptions

ROW = 64  # Elements of a table's row.
ENTRIES = 1 << 19


class Contest(NamedTuple):
    """Both give the same tensor the first time that they are called."""

    ours: Callable[[], Tensor]
    theirs: Callable[[], Tensor]


def shift(rank: Rank, x: Tensor, out: Tensor, distance: int = 1) -> Tensor:
    sending = dist.isend(x.cpu(), (rank.rank + distance) % rank.size, rank.group)
    host = out.cpu()
    dist.recv(host, (rank.rank - distance) % rank.size, rank.group)
    assert sending is not None
    sending.wait()
    return out.copy_(host)


@contextmanager
def pipeline(rank: Rank, x: Tensor, options: PeerOptions) -> Iterator[Contest]:
    out, spare = torch.zeros_like(x), torch.zeros_like(x)
    with expertway.Pipeline(rank.group, max_bytes=x.nbytes, peers=[(rank.rank + 1) % rank.size], **options) as pipe:

        def ours() -> Tensor:
            pipe.send(x, (rank.rank + 1) % rank.size)
            return pipe.receive(out, (rank.rank - 1) % rank.size)

        yield Contest(ours, lambda: shift(rank, x, spare))


@contextmanager
def look_up(rank: Rank, x: Tensor, options: PeerOptions) -> Iterator[Contest]:
    shard = torch.randn(ENTRIES, ROW, device=rank.device)
    indices = torch.randint(rank.size * ENTRIES, (len(x) // ROW, 1), device=rank.device)

    def to_all(values: Tensor, out_counts: list[int], counts: list[int]) -> Tensor:
        out = torch.empty((sum(out_counts), *values.shape[1:]), dtype=values.dtype)
        dist.all_to_all_single(out, values.cpu(), out_counts, counts, rank.group)
        return out.to(rank.device)

    def theirs() -> Tensor:
        wanted, order = indices[:, 0].sort()
        counts = torch.bincount(wanted // ENTRIES, minlength=rank.size)
        asked, asking = to_all(counts, [1] * rank.size, [1] * rank.size).tolist(), counts.tolist()
        rows = to_all(shard.index_select(0, to_all(wanted % ENTRIES, asked, asking)), asking, asked)
        return torch.empty_like(rows).index_copy_(0, order, rows)

    with expertway.Tables(rank.group, entries=ENTRIES, hidden=ROW, dtype=shard.dtype, **options) as tables:
        tables.write(shard)
        out = torch.zeros_like(x).view(-1, ROW)
        yield Contest(lambda: tables.look_up(indices, out=out).x, theirs)


@contextmanager
def collective(name: str, rank: Rank, x: Tensor, options: PeerOptions) -> Iterator[Contest]:
    plan = expertway.Plan()
    bucket, spare = plan.allocate(x.shape), x.clone()
    with expertway.Collectives(rank.group, plan, **options) as collectives:
        own, source = bucket.copy_(x).chunk(rank.size)[rank.rank], x.chunk(rank.size)[rank.rank]
        reduced = torch.zeros_like(source, device="cpu")

        def ours() -> Tensor:
            if name == "all_gather":
                collectives.all_gather(bucket, source)
            else:
                getattr(collectives, name)(bucket)
            return own if name == "reduce_scatter" else bucket

        def theirs() -> Tensor:
            host = spare.cpu()
            if name == "reduce_scatter":
                dist.reduce_scatter_tensor(reduced, host, group=rank.group)
                return reduced.to(rank.device)
            if name == "all_gather":
                dist.all_gather_into_tensor(host, source.cpu(), rank.group)
            else:
                dist.all_reduce(host, group=rank.group)
            return spare.copy_(host)

        yield Contest(ours, theirs)


@contextmanager
def replica(name: str, rank: Rank, x: Tensor, options: PeerOptions) -> Iterator[Contest]:
    plan = expertway.Plan()
    slot, own, spare, total = plan.allocate((1, len(x))), x.clone(), torch.zeros_like(x), x.clone()
    mapping = torch.arange(rank.size, dtype=torch.int32, device=rank.device).roll(1)[:, None]
    with expertway.Replicas(rank.group, plan, **options) as replicas:
        slot.copy_(x)
        arguments = (slot, own[None], mapping)

        def ours() -> Tensor:
            getattr(replicas, name)(*arguments)
            return slot[0] if name == "copy_weights" else own

        def theirs() -> Tensor:
            return shift(rank, x, spare) if name == "copy_weights" else total.add_(shift(rank, x, spare, -1))

        yield Contest(ours, theirs)


CONTESTS: dict[str, Callable[[Rank, Tensor, PeerOptions], AbstractContextManager[Contest]]] = {
    "send_and_receive": pipeline,
    "look_up": look_up,
    **{name: partial(collective, name) for name in ("all_gather", "reduce_scatter", "all_reduce")},
    **{name: partial(replica, name) for name in ("copy_weights", "add_gradients")},
}


def measure(rank: Rank, name: str, size: int, nodes: int, sms: int | None) -> list[list[float]]:
    os.environ.update(EXPERTWAY_NODE=str(rank.rank * nodes // rank.size), EXPERTWAY_PROVIDER="tcp")
    on_gpu = rank.device.type == "cuda"
    unit = ROW * rank.size
    x = torch.randn(-(-size // (4 * unit)) * unit, device=rank.device)
    copy = torch.zeros_like(x)
    with CONTESTS[name](rank, x, {"device": rank.device, "sms": sms or (None if on_gpu else 1)}) as (ours, theirs):
        found = ours().clone()
        settle(rank)
        torch.testing.assert_close(found, theirs())
        calls = ((ours, on_gpu), (lambda: copy.copy_(x), on_gpu), (theirs, False))
        return [time_calls(rank, call, graphed)[0] for call, graphed in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="+", choices=list(CONTESTS), default=list(CONTESTS), help="default: all")
    parser.add_argument("--bytes", nargs="+", type=int, default=[4096, 64 << 20], help="default: 4 KiB and 64 MiB")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--nodes", type=int, default=1, help="joined by loopback tcp; default: 1")
    parser.add_argument("--sms", type=int, help="default: the library's, or one thread")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    args = parser.parse_args()
    for name, value, least in (("ranks", args.ranks, 2), ("nodes", args.nodes, 1), ("bytes", min(args.bytes), 1)):
        if value < least:
            parser.error(f"--{name} is {value}; expected at least {least}")
    print(f"{'call':<16} {'bytes':>10} {'expertway':>10} {'copy':>10} {'gloo':>10}")
    with LocalRanks(args.ranks, args.device) as ranks:
        for name in args.calls:
            for size in args.bytes:
                samples = ranks.run(measure, name, size, args.nodes, args.sms)
                times = (median_of_slowest(list(by_rank)) for by_rank in zip(*samples, strict=True))
                print(f"{name:<16} {size:>10}", *(f"{each:10.1f}" for each in times), flush=True)


if __name__ == "__main__":
    main()

"""Measures what `expertway.balance` gains on skewed routing: by calculation for large clusters, and by counting.

Each expert has a random appeal, to which each token adds noise. A plan is made from one batch and judged on another.
Imbalance is the busiest rank's rows over the mean. Copies are the other nodes that a token visits, on average.
"""

import argparse
import os
import statistics
import time
from functools import partial

import torch
from torch import Tensor

import expertway
from expertway import balance
from expertway.launch import LocalRanks, Rank

EXPERTS, TOPK, GROUPS, TOP_GROUPS = 256, 8, 8, 4
NODE_RANKS = 8


def choose(layer: int, batch: int, tokens: int, skew: float, grouped: bool) -> Tensor:
    appeal = skew * torch.randn(EXPERTS, generator=torch.Generator().manual_seed(layer))
    noise = torch.randn(tokens, EXPERTS, generator=torch.Generator().manual_seed(1000 * (batch + 1) + layer))
    scores = (appeal + noise).view(tokens, GROUPS, -1)
    if grouped:
        losers = scores.topk(2).values.sum(-1).topk(GROUPS - TOP_GROUPS, largest=False).indices
        scores[torch.arange(tokens)[:, None], losers] = -torch.inf
    return scores.flatten(1).topk(TOPK).indices


def judge(owners: Tensor, ranks: int) -> tuple[float, float]:
    """Imbalance and copies, from each choice's rank: [ranks, tokens, topk]."""
    rows = owners.flatten().bincount(minlength=ranks)
    visits = torch.zeros(*owners.shape[:2], ranks // NODE_RANKS).scatter_(2, owners // NODE_RANKS, 1)
    visits[torch.arange(ranks), :, torch.arange(ranks) // NODE_RANKS] = 0
    return float(rows.max() * ranks / rows.sum()), float(visits.sum(2).mean())


def calculate(ranks: int, slots: int, layers: int, skew: float, grouped: bool) -> None:
    tokens, judged = 32768, min(layers, 4)
    loads = torch.stack(
        [choose(layer, 0, tokens, skew, grouped).flatten().bincount(minlength=EXPERTS) for layer in range(layers)]
    )
    nodes = [rank // NODE_RANKS for rank in range(ranks)]
    batches = [choose(layer, 1, tokens, skew, grouped).view(ranks, -1, TOPK) for layer in range(judged)]

    def report(name: str, owners: list[Tensor], more: str = "") -> None:
        imbalance, copies = map(statistics.mean, zip(*(judge(each, ranks) for each in owners), strict=True))
        print(f"{ranks} ranks, {slots} slots, {grouped=}, {name}: imbalance {imbalance:.2f}, copies {copies:.2f}{more}")

    report("no plan", [ids // (EXPERTS // ranks) for ids in batches])
    planners = {
        f"{groups=}": partial(balance.plan, loads, slots, nodes, groups=groups)
        for groups in [None, GROUPS][: 1 + grouped]
    }
    spare = (slots - EXPERTS) // ranks
    for each in (spare, 2 * spare):
        planners[f"owners fixed, {each} spare"] = partial(balance.plan_replicas, loads, each, nodes)
    for name, planner in planners.items():
        start = time.perf_counter()
        plan = planner()
        plan.map_for(0)
        seconds = time.perf_counter() - start
        maps = torch.stack([plan.map_for(rank)[:judged] for rank in range(ranks)], 1).long()
        sender, draw = torch.arange(ranks)[:, None, None], torch.rand(ranks, tokens // ranks, 1)
        owners = [
            table[sender, ids, (draw * (table >= 0).sum(-1)[sender, ids]).long()] // (plan.held.shape[1] // ranks)
            for table, ids in zip(maps, batches, strict=True)
        ]
        report(name, owners, f"; worst layer as planned {plan.imbalance.max():.3f}; {seconds:.2f} s")


def count(rank: Rank, slots: int, nodes: int, skew: float, grouped: bool) -> dict[str, tuple[int, int]]:
    """This rank's rows, and the bytes that it sent to other nodes in a dispatch and a combine."""
    os.environ.update(EXPERTWAY_NODE=str(rank.rank * nodes // rank.size), EXPERTWAY_PROVIDER="tcp")
    tokens = 2048
    x = torch.ones(tokens, 1024, dtype=torch.bfloat16)
    first, second = (choose(0, 2 * rank.rank + nth, tokens, skew, grouped) for nth in (0, 1))
    with expertway.Exchange(rank.group, experts=EXPERTS, device="cpu", sms=1) as exchange:

        def round_trip(experts: int, expert_map: Tensor | None) -> tuple[int, int]:
            before = sum(peer.bytes for peer in exchange.network_traffic())
            batch = exchange.dispatch(x, second, experts=experts, expert_map=expert_map)
            assert torch.equal(exchange.combine(batch.x, batch), TOPK * x)
            return len(batch.x), sum(peer.bytes for peer in exchange.network_traffic()) - before

        loads = balance.global_loads(exchange, exchange.dispatch(x, first).counts)
        results = {"no plan": round_trip(EXPERTS, None)}
        for groups in [None, GROUPS][: 1 + grouped]:
            plan = balance.plan(loads, slots, exchange.nodes, groups=groups)
            results[f"{groups=}"] = round_trip(slots, plan.map_for(rank.rank))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skew", type=float, default=0.5)
    parser.add_argument("--layers", type=int, default=60)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for ranks, slots in ((32, 288), (64, 320)):
        for grouped in (False, True):
            calculate(ranks, slots, arguments.layers, arguments.skew, grouped)
    with LocalRanks(8, "cpu") as processes:
        for slots, nodes, grouped in ((288, 4, False), (288, 4, True), (512, 2, False)):
            results = processes.run(count, slots, nodes, arguments.skew, grouped)
            for name in results[0]:
                rows, sent = zip(*(each[name] for each in results), strict=True)
                print(
                    f"counted on 8 ranks in {nodes} nodes, {slots} slots, {grouped=}, {name}: "
                    f"imbalance {max(rows) / statistics.mean(rows):.2f}, {sum(sent) / 1e6:.1f} MB between nodes"
                )


if __name__ == "__main__":
    main()

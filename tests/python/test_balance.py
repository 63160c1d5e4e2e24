"""The planner, judged only by its plans' slots and maps, and the loads that it is given."""

import itertools
import random

import pytest
import torch

import expertway
from expertway import balance
from support.cluster import Cluster
from support.pool import new_exchange, shared_exchange


def skewed(*shape, spread=1.0, seed=0):
    return (spread * torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)).exp()


def owners_of(plan):
    return torch.cat([torch.full((plan.held_by(rank).shape[-1],), rank) for rank in range(len(plan.nodes))])


def flows(plan, loads, **options):
    """[ranks, layers, slots]: what each rank sends to each slot, if all that take part send the same loads."""
    sent = torch.zeros(len(plan.nodes), *plan.held.shape, dtype=torch.float64)
    for rank, node in enumerate(plan.nodes):
        if node >= 0 and not options.get("masked", [0] * len(plan.nodes))[rank]:
            table = plan.map_for(rank, **options).long()
            used, slots = table >= 0, table.clamp(min=0)
            assert (used[..., :-1] >= used[..., 1:]).all(), "a row goes on after a -1"
            experts = plan.held.gather(-1, slots.flatten(-2)).view_as(slots)
            assert (experts == torch.arange(plan.experts)[:, None])[used].all(), "a slot holds another expert"
            shares = used * (loads / used.sum(-1).clamp(min=1))[..., None]
            sent[rank].scatter_add_(-1, slots.flatten(-2), shares.flatten(-2))
    return sent


def imbalance_of(plan, sent):
    by_rank = torch.zeros(*sent.shape[1:-1], len(plan.nodes), dtype=torch.float64)
    by_rank.index_add_(-1, owners_of(plan), sent.sum(0))
    return by_rank.amax(-1) / by_rank.sum(-1) * sum(node >= 0 for node in plan.nodes)


def local_share(plan, sent):
    nodes = torch.tensor(plan.nodes)
    return float(sent.movedim(0, -2)[..., nodes[:, None] == nodes[owners_of(plan)]].sum() / sent.sum())


def random_problem(seed):
    draw = random.Random(seed)
    nodes = [draw.choice([-1, 0, 0, 1, 1, 5, 7]) for _ in range(draw.randint(0, 9))] + [0]
    draw.shuffle(nodes)
    groups = draw.randint(1, 5)
    experts = groups * draw.randint(1, 5)
    fewest = -(-experts // sum(node >= 0 for node in nodes)) * len(nodes)
    slots = fewest + draw.choice([0, 1, draw.randint(0, 12), draw.randint(0, experts * len(nodes))])
    loads = skewed(3, experts, spread=draw.choice([0, 0.5, 3]), seed=seed)
    loads[0, :: draw.randint(2, 4)] *= experts == 1
    return loads, slots, nodes, {"groups": draw.choice([None, groups]), "tolerance": draw.choice([0, 0.02, 1e9])}


def test_random_plans_are_valid_and_their_maps_give_the_promised_balance():
    for seed in range(250):
        loads, slots, nodes, options = random_problem(seed)
        plan, experts = balance.plan(loads, slots, nodes, **options), loads.shape[1]
        for rank, node in enumerate(nodes):
            for held in plan.held_by(rank).tolist():
                used = [expert for expert in held if expert >= 0]
                assert len(set(used)) == len(used) == (min(len(held), experts) if node >= 0 else 0), seed
        sent = flows(plan, loads)
        torch.testing.assert_close(sent.sum((0, 2)), loads.sum(1) * sum(node >= 0 for node in nodes))
        torch.testing.assert_close(imbalance_of(plan, sent), plan.imbalance, rtol=1e-4, atol=0)
        even = flows(plan, loads, prefer_local=False)
        assert local_share(plan, sent) >= local_share(plan, even) - 1e-9, seed
        assert plan.map_for(nodes.index(0)).shape == (3, experts, min(slots - experts + 1, len(nodes)))
        # A layer's plan depends on nothing else.
        assert torch.equal(balance.plan(loads[1].tolist(), slots, nodes, **options).held, plan.held[1]), seed


def test_random_plans_that_keep_the_owners_are_valid_and_never_worse_than_none():
    for seed in range(150):
        loads, _, nodes, options = random_problem(seed)
        nodes, experts, spare = [max(node, 0) for node in nodes], loads.shape[1], 1 + seed % 4
        plan = balance.plan_replicas(loads, spare, nodes, tolerance=options["tolerance"])
        owned = torch.arange(experts).tensor_split(len(nodes))
        for rank, own in enumerate(owned):
            for held in plan.held_by(rank).tolist():
                assert held[:-spare] == own.tolist(), seed
                used = [expert for expert in held if expert >= 0]
                assert len(set(used)) == len(used), seed
        for prefer_local in (True, False):
            sent = flows(plan, loads, prefer_local=prefer_local)
            torch.testing.assert_close(sent.sum((0, 2)), loads.sum(1) * len(nodes))
            torch.testing.assert_close(imbalance_of(plan, sent), plan.imbalance, rtol=1e-4, atol=0)
        unplanned = torch.stack([loads[:, own].sum(1) for own in owned]).amax(0) * len(nodes) / loads.sum(1)
        assert (plan.imbalance <= unplanned * 1.0001).all(), seed
        assert options["tolerance"] < 1 or (plan.held >= 0).sum() == loads.numel(), seed
        alone = balance.plan_replicas(loads[1].tolist(), spare, nodes, tolerance=options["tolerance"])
        assert torch.equal(alone.held, plan.held[1]), seed


def test_owners_are_relieved_by_few_replicas_and_within_their_node_if_that_is_enough():
    def replicas(loads, **options):
        plan = balance.plan_replicas(loads, 1, [0, 0, 1, 1], **options)
        return [int(plan.held_by(rank)[-1]) for rank in range(4)]

    assert replicas([5, 5, 5, 5]) == [-1, -1, -1, -1]
    assert replicas([12, 1, 0, 7], tolerance=0.5) == [-1, 0, -1, -1]  # Although rank 2 is idler.
    assert replicas([40, 0, 0, 0]) == [-1, 0, 0, 0]
    assert balance.plan_replicas(skewed(4, 256, spread=0.8), 2, [0] * 32 + [1] * 32).imbalance.max() < 1.1


@pytest.mark.parametrize(
    ("spare", "nodes", "message"), [(0, [0, 0], "spare is 0"), (1.5, [0], "spare is 1.5"), (1, [0, -1], "present")]
)
def test_plans_that_keep_the_owners_need_spare_slots_and_every_rank(spare, nodes, message):
    with pytest.raises(expertway.InvalidArgumentError, match=message):
        balance.plan_replicas([1, 2], spare, nodes)


def test_maps_steer_around_masked_ranks_and_keep_the_other_replicas_even():
    for seed in range(60):
        loads, slots, nodes, options = random_problem(seed)
        plan = balance.plan(loads, slots, nodes, **options)
        masked = [int(node == 1 or rank % 4 == 3) for rank, node in enumerate(nodes)]
        senders = sum(node >= 0 and not lost for node, lost in zip(nodes, masked, strict=True))
        if senders == sum(node >= 0 for node in nodes):
            continue
        alive = (plan.held >= 0) & (torch.tensor(masked)[owners_of(plan)] == 0)
        held = plan.held.clamp(min=0)
        replicas = torch.zeros_like(loads).scatter_add_(1, held, alive.double())
        expected = alive * (senders * loads / replicas.clamp(min=1)).gather(1, held)
        torch.testing.assert_close(flows(plan, loads, masked=masked).sum(0), expected)


def best_imbalance(loads, ranks, each):
    def busiest(placement):
        replicas = [sum(expert in held for held in placement) for expert in range(len(loads))]
        return max(sum(loads[e] / replicas[e] for e in held) for held in placement) if min(replicas) else sum(loads)

    choices = itertools.combinations(range(len(loads)), each)
    return min(map(busiest, itertools.combinations_with_replacement(choices, ranks))) * ranks / sum(loads)


def test_small_plans_are_near_the_best_that_a_full_search_finds():
    ratios = []
    for seed in range(200):
        draw = random.Random(seed)
        ranks, each = draw.randint(2, 4), draw.randint(2, 3)
        loads = [draw.lognormvariate(0, 1) for _ in range(draw.randint(each, min(6, ranks * each)))]
        plan = balance.plan(loads, ranks * each, [0] * ranks, tolerance=0)
        ratios.append(float(plan.imbalance) / best_imbalance(loads, ranks, each))
    assert 1 - 1e-5 < min(ratios) <= max(ratios) < 1.25
    assert sum(ratios) / len(ratios) < 1.015


def test_a_spare_slot_may_go_to_the_idlest_expert():
    assert sorted(balance.plan([10, 9, 1], 4, [0, 0]).held.tolist()) == [0, 1, 2, 2]


@pytest.mark.parametrize("groups", [None, 8])
@pytest.mark.parametrize("nodes", [[rank // 8 for rank in range(64)], [0] * 8 + [1] * 5 + [-1] * 2 + [2] * 17])
def test_large_plans_are_within_the_tolerance_of_perfect(nodes, groups):
    assert balance.plan(skewed(60, 256), 320, nodes, groups=groups).imbalance.max() <= 1.02


def test_replicas_spread_over_the_nodes_and_serve_their_own():
    loads = torch.tensor([[40.0] * 4 + [1.0] * 28], dtype=torch.float64)
    plan = balance.plan(loads, 44, [0, 1, 2, 3])
    assert all(plan.held_by(rank)[0, :4].tolist() == [0, 1, 2, 3] for rank in range(4))
    plan = balance.plan(loads, 44, [0, 0, 0, 0, 1, 1, 1, 1])
    assert local_share(plan, flows(plan, loads)) == pytest.approx((160 + 28 / 2) / 188)


def test_nodes_with_room_for_every_expert_send_nothing_away_unless_that_costs_balance():
    nodes, loads = [0] * 4 + [1] * 4, skewed(2, 32, spread=0.5)
    plan = balance.plan(loads, 64, nodes)
    assert local_share(plan, flows(plan, loads)) == pytest.approx(1)
    loads[:, 0] = loads.sum(1)
    plan = balance.plan(loads, 64, nodes)
    assert plan.imbalance.max() < 1.03
    assert local_share(plan, flows(plan, loads)) < 0.99


@pytest.mark.parametrize("node_ranks", [(8, 8, 8, 8), (4, 12, 16)])
def test_a_group_stays_on_one_node_as_far_as_balance_allows(node_ranks):
    nodes = [node for node, ranks in enumerate(node_ranks) for _ in range(ranks)]

    def share_at_home(loads, **options):
        plan = balance.plan(loads, 288, nodes, **options)
        place = plan.held // 32 * len(node_ranks) + torch.tensor(nodes)[owners_of(plan)]
        by_place = loads.new_zeros(len(loads), 8 * len(node_ranks)).scatter_add_(1, place, flows(plan, loads).mean(0))
        return by_place.view(len(loads), 8, -1).amax(2).sum() / loads.sum()

    loads = skewed(10, 256)
    assert share_at_home(loads) < 0.6
    assert 0.9 < share_at_home(loads, groups=8) < share_at_home(loads, groups=8, tolerance=float("inf"))


def test_without_loads_the_plan_is_even():
    assert balance.plan(torch.zeros(6, dtype=torch.int32), 12, [0, 0, 1, 1]).held.bincount().tolist() == [2] * 6


PLAN = {"loads": [1, 2, 3, 4], "slots": 6, "nodes": [0, 0, -1]}


@pytest.mark.parametrize(
    ("changed", "match"),
    [
        ({"loads": [[1, 2], [3, -4]]}, r"loads\[1, 1\] is -4"),
        ({"loads": torch.tensor([1, torch.nan])}, r"loads\[1\] is nan"),
        ({"loads": []}, r"loads has shape \[0\]"),
        ({"loads": [[1], [2, 3]]}, "loads is not an array of numbers"),
        ({"slots": 3}, "slots is 3; expected at least one for each of the 4 experts"),
        ({"slots": 6.0}, "slots is 6.0; expected an integer"),
        ({"slots": 9000}, "is 9000; expected 1 to 8192"),
        ({"slots": 4}, "the 2 ranks that are present have 3 of the 4 slots, for 4 experts"),
        ({"nodes": [-1, -1]}, r"nodes is \[-1, -1\]"),
        ({"nodes": [0, -2]}, r"nodes is \[0, -2\]"),
        ({"groups": 3}, "groups is 3; expected a divisor of the 4 experts"),
        ({"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_bad_arguments_are_named(changed, match):
    with pytest.raises(expertway.InvalidArgumentError, match=match):
        balance.plan(**PLAN | changed)


def test_bad_ranks_and_counters_are_named():
    plan, counts = balance.plan(**PLAN), torch.zeros(4, dtype=torch.int32)
    with expertway.Exchange(experts=4, device="cpu", window_bytes=1 << 20) as exchange:
        for call, match in (
            (lambda: plan.held_by(3), "rank is 3; expected 0 to 2"),
            (lambda: plan.map_for(2), "rank is 2, which is absent or masked"),
            (lambda: plan.map_for(0, masked=[1]), r"masked has shape \[1\]; expected \[ranks\] = \[3\]"),
            (lambda: balance.global_loads(exchange, counts, plan), "the plan is for 3 ranks, but the exchange has 1"),
            (lambda: balance.global_loads(exchange, counts[1:]), r"expert_load has shape \[3\]; expected \[4\]"),
            (lambda: balance.global_loads(exchange, counts.float()), "expert_load is of torch.float32"),
        ):
            with pytest.raises(expertway.InvalidArgumentError, match=match):
                call()


def skewed_ids(rank, layer):
    generator = torch.Generator().manual_seed(10 * rank + layer)
    return torch.multinomial(skewed(1, 24, seed=layer).expand(1000, -1), 2, generator=generator)


def rebalance(rank):
    """For each of three steps, the rows of the second layer and the bytes that it sent to other nodes."""
    exchange, x = shared_exchange(rank, topk=2, hidden=50), torch.ones(1000, 50, device=rank.device)
    chosen = torch.stack([torch.cat([skewed_ids(each, layer) for each in range(rank.size)]) for layer in (0, 1)])
    expected = torch.stack([layer.flatten().bincount(minlength=24) for layer in chosen])
    plan, measured = balance.plan(torch.ones(2, 24), 24, exchange.nodes), []
    for slots in (34, 48, 48):
        counters = torch.zeros_like(plan.held_by(rank.rank), dtype=torch.int32, device=rank.device)
        for layer, expert_map in enumerate(plan.map_for(rank.rank).to(rank.device)):
            before = sum(peer.bytes for peer in exchange.network_traffic())
            options = {"experts": plan.held.shape[1], "expert_map": expert_map, "expert_load": counters[layer]}
            batch = exchange.dispatch(x, skewed_ids(rank.rank, layer).to(rank.device), **options)
        measured.append((len(batch.x), sum(peer.bytes for peer in exchange.network_traffic()) - before))
        loads = balance.global_loads(exchange, counters, plan)
        assert torch.equal(loads, expected)
        plan = balance.plan(loads, slots, exchange.nodes)
    return measured


def test_counting_planning_and_dispatching_even_out_rows_and_cut_traffic(node_pool):
    steps = [torch.tensor(step).double() for step in zip(*node_pool.across(Cluster(2)).run(4, rebalance), strict=True)]
    imbalance, sent = [step[:, 0].max() / step[:, 0].mean() for step in steps], [step[:, 1].sum() for step in steps]
    assert imbalance[0] > 1.2
    assert max(imbalance[1:]) < 1.05
    assert sent[1] < 0.6 * sent[0]
    assert sent[2] < 0.1 * sent[0]


def count_without_a_rank(rank):
    with new_exchange(rank, experts=5, carry_on=True, size=3, rank=2 * rank.rank, window_bytes=2 << 20) as exchange:
        counts = torch.tensor(list(exchange.local_experts()), device=rank.device) + (1 << 40)
        assert (balance.global_loads(exchange, counts) - (1 << 40)).tolist() == [0, 1, -(1 << 40), -(1 << 40), 4]
        plan = balance.plan([5, 1, 1], 5, exchange.nodes)
        ids = torch.tensor([[0, 1, 2]], device=rank.device)
        x = torch.ones(1, 8, device=rank.device)
        batch = exchange.dispatch(x, ids, expert_map=plan.map_for(exchange.rank).to(rank.device))
        assert torch.equal(exchange.combine(batch.x, batch), 3 * x)
        assert balance.global_loads(exchange, batch.counts, plan).tolist() == [2, 2, 2]


def test_an_absent_rank_counts_nothing_and_is_given_nothing(node_pool):
    node_pool.run(2, count_without_a_rank)

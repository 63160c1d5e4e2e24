"""Dispatching with a map from logical experts to their replicas."""

import itertools

import pytest
import torch

import expertway
from gradient_case import Case, run_experts
from support.cluster import Cluster
from support.compare import assert_same
from support.debugging import debug_exchange
from support.graphs import capture
from support.pool import new_exchange, shared_exchange
from support.trip import LAYOUTS
from test_failures import expect_failure

HELD = torch.tensor([0, 1, 2, 0, 3, 4, 0, 1, 5, 1, 6])  # Each slot's logical expert.
SLOTS, LOGICAL, TOPK = len(HELD), 7, 3


def map_of(held, seed):
    """Each row has its replicas in an order of its own."""
    order = torch.randperm(len(held), generator=torch.Generator().manual_seed(seed))
    rows = [order[held[order] == expert].tolist() for expert in range(LOGICAL)]
    return torch.tensor([row + [-1] * (3 - len(row)) for row in rows], dtype=torch.int32)


def inputs(rank, tokens, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + rank.rank)
    x, weights = (torch.randn(tokens, width, generator=generator) for width in (16, TOPK))
    ids = torch.randint(-1, LOGICAL, (tokens, TOPK), generator=generator)
    return [each.to(rank.device) for each in (x, ids, weights, map_of(HELD, 100 * seed + rank.rank))]


def assert_replicas_of(ids, batch, held=HELD):
    slots = expertway.sent_ids(batch).cpu()
    assert_same("the slots' experts", torch.where(slots < 0, -1, held[slots]), ids.cpu().long())


def compare_with_slots_as_ids(rank, exchange):
    for seed, (layout, max_tokens, split) in enumerate(itertools.product(LAYOUTS, (None, 40), (False, True))):
        x, ids, weights, expert_map = inputs(rank, (40, 0, 17)[rank.rank], seed)
        if seed % 3 == 1:
            ids, expert_map = ids.int(), expert_map.long().T.contiguous().T
        options = {"experts": SLOTS, "layout": layout, "max_tokens": max_tokens, "zero": "unused"}
        options["capacity"] = max_tokens and 200
        given = ids.clone()
        if split:
            first, second = (exchange.send_dispatch(x, ids, weights, expert_map=expert_map, **options) for _ in "12")
            batch = first.receive()
            assert_same("the second call's rows", second.receive().x, batch.x)
        else:
            batch = exchange.dispatch(x, ids, weights, expert_map=expert_map, **options)
        assert_same("the caller's ids", ids, given)
        assert_replicas_of(ids, batch)

        plain = exchange.dispatch(x, expertway.sent_ids(batch).to(ids.dtype), weights, **options)
        for name in ("x", "weights", "counts", *["ids"] * (layout == "compact")):
            assert_same(name, getattr(batch, name), getattr(plain, name))
        assert_same("the sums", exchange.combine(batch.x, batch), exchange.combine(plain.x, plain))
        expert_map.fill_(0)
        assert_same("the replay", exchange.dispatch(x, batch, zero="unused").x, batch.x)
    exchange.synchronize()


def compare_without_debug(rank):
    compare_with_slots_as_ids(rank, shared_exchange(rank))


def test_a_mapped_dispatch_equals_one_that_names_the_slots(pool):
    pool.run(3, compare_without_debug)


def compare_with_debug(rank):
    with debug_exchange(rank) as exchange:
        compare_with_slots_as_ids(rank, exchange)


def test_debug_mode_checks_mapped_calls(node_pool):
    node_pool.run(2, compare_with_debug)


def slots_chosen(rank, ids, expert_map, **options):
    x = torch.zeros(len(ids), 1, device=rank.device)
    options |= {"experts": 16, "expert_map": expert_map.to(rank.device)}
    return expertway.sent_ids(shared_exchange(rank).dispatch(x, ids.to(rank.device), **options)).cpu()


def spread_tokens(rank):
    tokens = torch.arange(3360)[:, None]
    for replicas, period in itertools.product((2, 3, 7, 16), (1, 2, 3, 7, 16)):
        slots = slots_chosen(rank, torch.where(tokens % period == 0, 0, -1), torch.arange(replicas)[None])
        counts = slots[slots >= 0].bincount(minlength=replicas)
        assert (counts - 3360 / period / replicas).abs().max() <= (2 if period == 1 else 8), (
            f"every {period}th token gave {counts}"
        )
    twice = slots_chosen(rank, 0 * tokens, torch.tensor([[4, 9, 4, -1, 12]])).flatten().bincount()
    assert len(twice) == 10
    assert abs(twice[4] - 2240) + abs(twice[9] - 1120) <= 6


def test_replicas_share_tokens_evenly_whatever_the_period_of_the_routing(node_pool):
    node_pool.run(1, spread_tokens)


def send_one_token(rank):
    return int(slots_chosen(rank, torch.zeros(1, 1, dtype=torch.int64), torch.arange(4)[None]))


def test_ranks_with_one_token_each_spread_over_the_replicas(node_pool):
    counts = torch.tensor(node_pool.run(8, send_one_token)).bincount(minlength=4)
    assert 1 <= counts.min() <= counts.max() <= 3


def vary_the_rest(rank):
    _, ids, _, expert_map = inputs(rank, 2000)
    slots = slots_chosen(rank, ids, expert_map, sms=1)
    assert_same("with more SMs", slots_chosen(rank, ids, expert_map, sms=3), slots)
    others = ids[:500].clone()
    others[::2] = 0
    assert_same("among other tokens", slots_chosen(rank, others, expert_map)[1::2], slots[1:500:2])


def test_a_replica_depends_on_neither_the_budget_nor_the_other_tokens(node_pool):
    node_pool.run(2, vary_the_rest)


def sums_of(rank, exchange, x, ids, weights, expert_map, held):
    """Logical expert e multiplies by e + 1.5."""
    options = {"layout": "slabs", "max_tokens": len(x), "capacity": TOPK * rank.size * len(x)}
    batch = exchange.dispatch(x, ids, weights, experts=len(held), expert_map=expert_map, **options)
    local = exchange.local_experts(experts=len(held))
    return exchange.combine(batch.x * (held[local.start : local.stop, None, None] + 1.5), batch, sum="at_home")


def sum_at_home(rank):
    exchange, (x, ids, weights, expert_map) = shared_exchange(rank), inputs(rank, 50)
    unmapped = sums_of(rank, exchange, x, ids, weights, None, torch.arange(LOGICAL, device=rank.device))
    moved = sums_of(rank, exchange, x.flip(0), ids.flip(0), weights.flip(0), expert_map, HELD.to(rank.device))
    assert_same("the sums", moved.flip(0), unmapped)


def test_sums_at_home_depend_on_neither_the_map_nor_a_tokens_place(pool):
    pool.run(3, sum_at_home)


def change_between_replays(rank, tokens):
    exchange, held = shared_exchange(rank), HELD.to(rank.device, copy=True)
    x, ids, weights, expert_map = inputs(rank, tokens)
    out = torch.empty_like(x)
    graph = capture(lambda: out.copy_(sums_of(rank, exchange, x, ids, weights, expert_map, held)))
    for seed in range(1, 4):
        moved = HELD[torch.randperm(SLOTS, generator=torch.Generator().manual_seed(seed))]
        held.copy_(moved)
        expert_map.copy_(map_of(moved, rank.rank))
        ids.copy_(inputs(rank, tokens, seed)[1])
        graph.replay()
        exchange.synchronize()
        assert_same("the sums", out, sums_of(rank, exchange, x, ids, weights, None, torch.arange(LOGICAL).to(held)))


@pytest.mark.parametrize("tokens", [8, 3000], ids=["decode", "streaming"])
def test_a_map_changes_between_replays_of_a_graph(gpu_pool, tokens):
    gpu_pool.run(3, change_between_replays, tokens)


def spoil(rank, chosen, row, match, max_tokens):
    x, ids, _, expert_map = inputs(rank, 12)
    ids[ids == 2] = 3
    if rank.rank == 1:
        ids[11, 2] = chosen
        expert_map[2] = torch.tensor(row)
    with new_exchange(rank, experts=SLOTS, max_tokens=max_tokens, window_bytes=2 << 20) as exchange:
        expect_failure(exchange, expertway.BadIdError, match, lambda on: on.dispatch(x, ids, expert_map=expert_map))


BAD_VALUES = {
    "a slot as an id": (7, [2, -1, -1], r"rank 1.*topk_ids\[11, 2\] is 7; with 7 experts", None),
    "a wide id": (-(1 << 40), [2, -1, -1], r"topk_ids\[11, 2\] is -1099511627776;", 12),
    "a large entry": (2, [2, 11, -1], r"expert_map\[2, 1\] is 11; with 11 experts", 12),
    "a negative entry": (2, [-2, 2, 2], r"expert_map\[2, 0\] is -2; with 11 experts", None),
    "no replica": (2, [-1, 2, -1], r"topk_ids\[11, 2\] is 2, for which expert_map has no replica", None),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_named_on_every_rank(node_pool, name):
    node_pool.run(2, spoil, *BAD_VALUES[name])


def test_a_bad_value_is_named_on_other_nodes(node_pool):
    node_pool.across(Cluster(2)).run(3, spoil, *BAD_VALUES["a slot as an id"])


def carry_on_after_a_bad_id(rank):
    x, ids = torch.ones(4, 8, device=rank.device), torch.tensor([[0, 1]] * 4, device=rank.device)
    expert_map = torch.tensor([[0, 1], [1, -1]], device=rank.device)
    with new_exchange(rank, experts=2, carry_on=True, timeout=30, window_bytes=2 << 20) as exchange:
        if rank.rank == 1:
            with pytest.raises(expertway.BadIdError, match=r"topk_ids\[\d, 1\] is 2"):
                exchange.dispatch(x, 2 * ids, expert_map=expert_map)
            return
        exchange.dispatch(x, ids, expert_map=expert_map)
        assert exchange.masked().tolist() == [0, 1]
        batch = exchange.dispatch(x, ids, expert_map=expert_map.masked_fill(expert_map == 1, -1))
        assert expertway.sent_ids(batch).tolist() == [[0, -1]] * 4
        assert_same("the sums", exchange.combine(batch.x, batch), x)


def test_carrying_on_masks_the_rank_with_a_bad_id_and_leaves_out_experts_without_replicas(node_pool):
    node_pool.run(2, carry_on_after_a_bad_id, deadline=20)


@pytest.mark.parametrize(
    ("expert_map", "match"),
    [
        (torch.zeros(4, 2), "expert_map has dtype float32; expected int32 or int64"),
        (torch.arange(4), r"expert_map has shape \[4\]; expected \[logical experts, replicas\]"),
        (torch.zeros(4, 0, dtype=torch.int32), r"expert_map has shape \[4, 0\]; expected 1 to 8192"),
        (torch.zeros(8193, 1, dtype=torch.int32), r"expert_map has shape \[8193, 1\]"),
        ([[0]], "expert_map is a <class 'list'>"),
    ],
)
def test_a_malformed_map_is_refused(expert_map, match):
    x, ids = torch.ones(1, 8), torch.zeros(1, 1, dtype=torch.int64)
    with expertway.Exchange(experts=4, device="cpu", window_bytes=1 << 20) as exchange:
        with pytest.raises(expertway.InvalidArgumentError, match=match):
            exchange.dispatch(x, ids, expert_map=expert_map)
        with pytest.raises(expertway.InvalidArgumentError, match="a replay keeps its batch's replicas"):
            exchange.dispatch(x, exchange.dispatch(x, ids), expert_map=ids)


class ReplicatedCase(Case):
    """Every rank has all the logical experts' matrices, and its slots refer to them."""

    def share(self, rank, exchange, name):
        return slice(None) if name == "matrices" else super().share(rank, exchange, name)

    def layer(self, exchange, x, ids, weights, matrices, bias, second_bias):
        batch = exchange.dispatch(x, ids, weights, experts=SLOTS, **self.dispatch)
        held = HELD.tensor_split(exchange.size)[exchange.rank]
        return exchange.combine(run_experts(batch, matrices[held]), batch, bias=(bias, second_bias))


def differentiate(rank, compiles):
    exchange, expert_map = shared_exchange(rank, timeout=200), map_of(HELD, 0).to(rank.device)
    if compiles:
        torch.compiler.reset()
    for layout in ["grouped"] if compiles else LAYOUTS:
        options = {"expert_map": expert_map, "layout": layout}
        case = ReplicatedCase(tokens=(9, 5), chosen_experts=LOGICAL, learned=("x", "weights"), dispatch=options)
        layer = torch.compile(case.layer, backend="aot_eager", fullgraph=True) if compiles else case.layer
        case.check(rank, exchange, layer)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_gradients_come_home_from_the_replicas(node_pool, compiles):
    node_pool.run(2, differentiate, compiles, deadline=200)


def change_the_map_of_a_compiled_call(rank):
    exchange, (x, ids, weights, expert_map) = shared_exchange(rank), inputs(rank, 20)

    def dispatch(expert_map):
        batch = exchange.dispatch(x, ids, weights, experts=SLOTS, max_tokens=20, expert_map=expert_map)
        return batch.counts

    torch.compiler.reset()
    compiled = torch.compile(dispatch, backend="aot_eager", fullgraph=True)
    before = compiled(expert_map)
    expert_map.copy_(map_of(HELD.flip(0), 0))
    with torch.compiler.set_stance("fail_on_recompile"):
        after = compiled(expert_map)
    assert not torch.equal(before, after)
    assert_same("the counts", after, dispatch(expert_map))


def test_a_map_changes_without_recompiling(node_pool):
    node_pool.run(1, change_the_map_of_a_compiled_call, deadline=200)

"""Gradients of dispatch and combine, against one process."""

import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import expertway
from gradient_case import HIDDEN, TOPK, Case, layer_by_replay, nan_in_new_memory
from support.pool import new_exchange, shared_exchange
from support.trip import LAYOUTS

SIZES = ({}, {"max_tokens": 27})  # Room in a slab for repeated ids.
SUMS = ("by_rank", "by_column", "at_home")


def check_all(rank, cases, **config):
    for case in cases:
        case.check(rank, shared_exchange(rank, **config))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match_one_process(pool, layout):
    places = ("dispatch", None) if layout == "compact" else ("dispatch", "combine", None)
    cases = [
        Case(weights=weights, sum=order, dispatch={"layout": layout, "alignment": 4, **sizes}, seed=seed)
        for seed, (sizes, order, weights) in enumerate(itertools.product(SIZES, SUMS, places))
    ]
    pool.run(3, check_all, cases)


def test_narrow_types(node_pool):
    places = ("dispatch", "combine")
    node_pool.run(3, check_all, [Case(dtype=d, weights=w) for d in (torch.bfloat16, torch.float16) for w in places])


def test_no_tokens_on_most_ranks_and_no_experts_on_one(node_pool):
    cases = [Case((0, 0, 6), 2, 2, dispatch={"layout": layout, **sizes}) for layout in LAYOUTS for sizes in SIZES]
    node_pool.run(3, check_all, cases)


@pytest.mark.parametrize("config", [{}, {"hidden": HIDDEN, "topk": TOPK}], ids=["any shape", "fixed shape"])
def test_any_one_input_may_be_the_only_one_learned(node_pool, config):
    # A dispatch that is not recorded cannot know that the experts will learn, so it has to be asked for the zeros.
    cases = [
        Case(learned=(name,), weights=weights, dispatch={"layout": layout, "max_tokens": 27, "zero": "unused"})
        for name in ("x", "weights", "bias", "matrices")
        for layout, weights in [*itertools.product(LAYOUTS, ["dispatch"]), ("slabs", "combine")]
    ]
    node_pool.run(3, check_all, cases, **config)


def leave_nan_in_empty_rows(rank):
    exchange, case = shared_exchange(rank), Case()
    given = case.inputs(rank, exchange)
    with nan_in_new_memory():
        batch = exchange.dispatch(given.x, given.ids, given.weights, experts=7, max_tokens=9, zero="none")
        empty = torch.arange(len(batch.x), device=rank.device) >= batch.offsets[-1]
        assert batch.x[empty].isnan().all()
        assert batch.weights[empty].isnan().all()
        out = exchange.combine(batch.x, batch)
        gradients = torch.autograd.grad(out.sum(), [batch.x, batch.weights, given.x, given.weights])
    assert not gradients[0][empty].any()
    assert not gradients[1][empty].any()
    chosen = given.ids >= 0
    torch.testing.assert_close(gradients[2], (given.weights * chosen).sum(1, keepdim=True).expand(-1, HIDDEN))
    torch.testing.assert_close(gradients[3], given.x.sum(1, keepdim=True) * chosen)


def test_empty_rows_get_gradients_of_zero_whatever_they_hold(node_pool):
    node_pool.run(3, leave_nan_in_empty_rows)


def use_foreign_weights(rank):
    exchange = shared_exchange(rank)
    ids = torch.tensor([[0, 1, -1], [1, 1, 1]], device=rank.device)
    weights = torch.ones(2, 3, device=rank.device, requires_grad=True)
    x = torch.ones(2, HIDDEN, device=rank.device)
    batch = exchange.dispatch(x, ids, weights, experts=2, layout="compact", foreign_weights=True)
    assert not batch.x.requires_grad
    (batch.weights.sum() * 10**rank.rank).backward()
    assert weights.grad.tolist() == [[11] * 3, [10] * 3]


def test_foreign_weights_get_the_gradients_of_every_rank_that_saw_them(pool):
    pool.run(2, use_foreign_weights)


def layer_that_skips_idle_experts(exchange, x, ids, weights, matrices, bias, second_bias):
    """On a rank that receives nothing, `y` has no history and nothing is saved."""
    batch = exchange.dispatch(x, ids, experts=7)
    y = torch.empty_like(batch.x)
    for matrix, first, count in zip(matrices, batch.offsets.tolist(), batch.counts.tolist(), strict=False):
        if count:
            y[first : first + count] = (batch.x[first : first + count] @ matrix).tanh()
    return exchange.combine(y, batch) + bias + second_bias


def check_layer(rank, case, layer, reentrant=None):
    layer = layer or case.layer
    if reentrant is not None:
        layer = partial(checkpoint, layer, use_reentrant=reentrant)
    case.check(rank, shared_exchange(rank), layer)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
@pytest.mark.parametrize(
    ("case", "layer"),
    [
        (Case(dispatch={"layout": "slabs", "max_tokens": 27}), None),
        (Case(weights="combine"), None),
        (Case(), layer_by_replay),
        (Case(weights=None), layer_that_skips_idle_experts),
    ],
    ids=["static", "late weights", "replay and two combines", "idle experts are skipped"],
)
def test_layers(node_pool, case, layer, reentrant):
    node_pool.run(3, check_layer, case, layer, reentrant)


def small_inputs(rank):
    x = torch.ones(2, 128, device=rank.device)
    return x, torch.tensor([[0, 1], [1, 0]], device=rank.device), torch.ones(2, 2, device=rank.device)


def one_rank_learns(exchange, first, x, ids, weights):
    batch = exchange.dispatch(x.requires_grad_(first), ids)
    return exchange.combine(batch.x, batch)


def ranks_learn_different_inputs(exchange, first, x, ids, weights):
    batch = exchange.dispatch(x.requires_grad_(first), ids, weights.requires_grad_())
    return exchange.combine(batch.x, batch)


def one_rank_learns_late_weights(exchange, first, x, ids, weights):
    batch = exchange.dispatch(x.requires_grad_(), ids)
    return exchange.combine(batch.x, batch, topk_weights=weights.requires_grad_(first))


def ranks_learn_in_different_combines(exchange, first, x, ids, weights):
    batch = exchange.dispatch(x, ids)
    return sum(exchange.combine(batch.x.clone().requires_grad_(learns), batch) for learns in (first, not first))


def disagree(rank, layer):
    def train():
        for _ in range(2):
            out = layer(exchange, rank.rank == 0, *small_inputs(rank))
            if out.requires_grad:
                out.sum().backward()
        exchange.synchronize()

    with new_exchange(rank, experts=2) as exchange, pytest.raises(expertway.MismatchError) as caught:
        train()
    return str(caught.value)


@pytest.mark.parametrize(
    "layer",
    [one_rank_learns, ranks_learn_different_inputs, one_rank_learns_late_weights, ranks_learn_in_different_combines],
)
def test_ranks_that_disagree_about_requires_grad_all_get_an_error(node_pool, layer):
    messages = node_pool.run(2, disagree, layer)
    # A GPU reports a failure to a later call, which need not be in the backward pass.
    assert "requires_grad" in messages[0] or node_pool.device_type == "cuda"


def make_calls_without_gradients(rank):
    exchange = shared_exchange(rank, experts=2)
    x, ids, weights = small_inputs(rank)
    batch = exchange.dispatch(x.requires_grad_(), ids, weights)
    room, home, values = torch.empty_like(batch.x), torch.empty_like(x), torch.empty_like(weights)
    quiet = {
        "quantize='fp8'": lambda: exchange.dispatch(x, ids, quantize="fp8").x.float(),
        "torch.float64 rows": lambda: exchange.dispatch(x.double(), ids).x,
        "scales=": lambda: exchange.dispatch(x.detach(), ids, scales=x[:, :1]).scales,
        "send_dispatch": lambda: exchange.send_dispatch(x, ids).receive().x,
        "send_combine": lambda: exchange.send_combine(batch.x, batch).receive(),
    }
    warned = {
        "dispatch with out=": lambda: exchange.dispatch(x, ids, out=room).x,
        "combine with out=": lambda: exchange.combine(batch.x, batch, out=home),
        "out=": lambda: exchange.send_combine(batch.x, batch, out=home).receive(),
        "values=": lambda: exchange.combine(batch.x, batch, values=batch.x[:, 0], out_values=values),
    }
    for obstacle, call in (quiet | warned).items():
        with torch.no_grad():
            expected = call().clone()
        if obstacle in warned:
            with pytest.warns(UserWarning, match=obstacle):
                result = call()
        else:
            result = call()
        assert torch.equal(result, expected)
        with pytest.raises(expertway.InvalidArgumentError, match=f"{obstacle}.* cannot be differentiated"):
            result.sum().backward()
    assert not any(buffer.requires_grad for buffer in (room, home, values))

    cast = exchange.dispatch(x.detach(), ids, weights.requires_grad_(), quantize="fp8")
    cast.weights.sum().backward()
    assert torch.equal(weights.grad, torch.ones_like(weights))


def test_calls_that_cannot_be_differentiated_run_but_refuse_a_backward_pass(node_pool):
    node_pool.run(2, make_calls_without_gradients)


def record_or_not(rank):
    x, ids, weights = small_inputs(rank)
    x.requires_grad_()
    with new_exchange(rank, experts=2, autograd=False) as exchange:
        batch = exchange.dispatch(x, ids, weights)
        assert not batch.x.requires_grad
        assert not exchange.combine(batch.x.requires_grad_(), batch).requires_grad

    exchange = new_exchange(rank, experts=2)
    batch = exchange.dispatch(x, ids, weights)
    out = exchange.combine(batch.x, batch)
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()

    gc.disable()
    try:
        alive = [weakref.ref(exchange), weakref.ref(batch.x)]
        del exchange, batch, out, gradient
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_recording_can_be_turned_off_and_leaves_nothing_behind(node_pool):
    node_pool.run(2, record_or_not)

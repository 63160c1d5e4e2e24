"""The modules of expertway.nn, and the functions that train and gather them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import expertway
import expertway.nn
from dense_layer import SHAPE, check_moe, dense_moe, new_moe, whole_state
from support.pool import new_exchange, shared_exchange


def check_sizes(rank):
    for max_tokens, tokens, normalize in [(None, (9, 0, 5), True), (9, (9, 0, 5), False), (None, (0, 1, 0), True)]:
        check_moe(rank, new_moe(shared_exchange(rank, max_tokens=max_tokens), normalize=normalize), tokens)


def test_the_layer_matches_a_dense_one(pool):
    pool.run(3, check_sizes)


def run_under_autocast(rank):
    def forward(x):
        ids, weights = layer.route(x)  # In FP32, so that the choices are the reference's.
        with torch.autocast(rank.device.type, torch.bfloat16):
            out = layer.experts(x, ids, weights)
        assert out.dtype == x.dtype
        assert torch.equal(out, out.bfloat16().float())
        return out

    layer = new_moe(shared_exchange(rank))
    check_moe(rank, layer, (9, 5), forward, precision=torch.bfloat16)


def test_autocast(node_pool):
    node_pool.run(2, run_under_autocast)


def initial_state(rank):
    torch.manual_seed(0)
    state = expertway.nn.full_state_dict(expertway.nn.MoE(shared_exchange(rank), **SHAPE), rank.group)
    return state and {name: each.cpu() for name, each in state.items()}


def test_a_seed_gives_the_same_distinct_experts_over_any_ranks(node_pool):
    (alone,), (together, *others) = (node_pool.run(ranks, initial_state) for ranks in (1, 3))
    assert others == [None, None]
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
    assert len(alone["experts.down_proj"].unique(dim=0)) == SHAPE["experts"]


def average_gradients(rank, frozen_router):
    layer = new_moe(shared_exchange(rank))
    layer.router.requires_grad_(not frozen_router)
    parallel = expertway.nn.data_parallel(layer, rank.group)
    x = torch.randn(2, rank.size, 5, SHAPE["hidden"], generator=torch.Generator().manual_seed(0))
    for accumulated in x:
        parallel(accumulated[rank.rank].to(rank.device)).square().mean().backward()
    norm = expertway.nn.clip_grad_norm_(parallel, 0.01, rank.group)

    state = {name: each.requires_grad_(layer.get_parameter(name).requires_grad) for name, each in whole_state().items()}
    sum(dense_moe(state, accumulated.flatten(0, 1)).square().mean() for accumulated in x).backward()
    torch.testing.assert_close(norm.cpu(), nn.utils.clip_grad_norm_(state.values(), 0.01))
    assert norm > 0.01
    for name, whole in state.items():
        expected = layer.experts.share_of(whole.grad) if name.startswith("experts") else whole.grad
        torch.testing.assert_close(layer.get_parameter(name).grad, expected, rtol=1e-4, atol=1e-8, check_device=False)


@pytest.mark.parametrize("frozen_router", [False, True])
def test_accumulated_and_clipped_gradients_are_those_of_the_mean_loss(node_pool, frozen_router):
    node_pool.run(3, average_gradients, frozen_router)


def take_uneven_steps(rank, max_tokens):
    model = nn.Sequential(*(new_moe(shared_exchange(rank, max_tokens=max_tokens)) for _ in range(2)))
    model[1].experts.down_proj.detach().neg_()
    for steps in [(0, 3, 1), (2, 0, 0), (0, 0, 0)]:
        with expertway.nn.uneven_steps(model):
            for _ in range(steps[rank.rank]):
                x = torch.randn(3, SHAPE["hidden"])
                expected = -dense_moe(whole_state(), dense_moe(whole_state(), x))
                torch.testing.assert_close(model(x.to(rank.device)).cpu(), expected, rtol=1e-4, atol=1e-4)
    check_moe(rank, model[0], (1, 2, 3))


@pytest.mark.parametrize("max_tokens", [None, 3], ids=["exact", "static"])
def test_ranks_that_finish_early_serve_the_others(node_pool, max_tokens):
    node_pool.run(3, take_uneven_steps, max_tokens)


def make_mistakes(rank):
    exchange = shared_exchange(rank)
    layer, other = new_moe(exchange), new_moe(exchange)
    x = torch.ones(2, SHAPE["hidden"], device=rank.device)

    def step(run):
        with expertway.nn.uneven_steps(nn.Sequential(layer, other)):
            run()

    def wrap_plainly():
        DistributedDataParallel(expertway.nn.MoE(exchange, **SHAPE | {"experts": 4}), process_group=rank.group)(x)

    mistakes = {
        "experts is 1; expected at least one for each of 2": lambda: expertway.nn.MoE(
            exchange, **SHAPE | {"experts": 1}
        ),
        "topk is 8": lambda: expertway.nn.MoE(exchange, **SHAPE | {"topk": 8}),
        "width is 12": lambda: expertway.nn.MoE(exchange, **SHAPE | {"width": 12}),
        "autograd=False": lambda: new_moe(new_exchange(rank, autograd=False)),
        r"x has shape \[2, 8\]": lambda: layer(x[:, :8]),
        r"x has shape \[1, 2, 16\]": lambda: layer.experts(x[None], *layer.route(x)),
        "x is torch.float16": lambda: layer.experts(x.half(), *layer.route(x)),
        "the experts are torch.float64": lambda: new_moe(exchange, dtype=torch.float64)(x.double()),
        "a Linear, has no expertway.nn.Experts": lambda: expertway.nn.data_parallel(layer.router, rank.group),
        f"of {dist.get_world_size()} in the group": lambda: expertway.nn.full_state_dict(layer),
        "max_norm is 0": lambda: expertway.nn.clip_grad_norm_(layer, 0, rank.group),
        "wrap it with expertway.nn.data_parallel": wrap_plainly,
        "layer 1 ran in place of layer 0": lambda: step(lambda: other(x)),
        "ran only 1 of the model's 2": lambda: step(lambda: layer(x)),
        "a step has no tokens": lambda: step(lambda: layer(x[:0])),
        "already": lambda: expertway.nn.data_parallel(expertway.nn.data_parallel(other, rank.group), rank.group),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(expertway.InvalidArgumentError, match=message):
            mistake()


def test_mistakes_are_named(cpu_pool):
    cpu_pool.run(2, make_mistakes)

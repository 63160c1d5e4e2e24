"""`expertway.nn.MoE` with known parameters, and the same layer in one process."""

import torch
from torch.nn.functional import silu

import expertway.nn
from gradient_case import TOLERANCE, nan_in_new_memory

SHAPE = {"experts": 7, "topk": 2, "hidden": 16, "width": 8}


def whole_state():
    generator = torch.Generator().manual_seed(0)
    shapes = {"experts.gate_up_proj": (7, 16, 16), "experts.down_proj": (7, 16, 8), "router.weight": (7, 16)}
    return {name: torch.randn(shape, generator=generator) / 3 for name, shape in shapes.items()}


def new_moe(exchange, **options):
    layer = expertway.nn.MoE(exchange, **SHAPE, **options)
    layer.load_state_dict(whole_state())
    return layer


def dense_moe(state, x, normalize=True):
    """Every expert runs on every token, and those that were not chosen get a weight of zero."""
    chances = (x @ state["router.weight"].T).softmax(-1)
    weights = chances * (chances >= chances.sort(-1).values[:, -SHAPE["topk"], None])
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    gate, up = torch.einsum("th,ewh->tew", x, state["experts.gate_up_proj"]).chunk(2, -1)
    return torch.einsum("tew,ehw,te->th", silu(gate) * up, state["experts.down_proj"], weights)


def check_moe(rank, layer, tokens, forward=None, seed=0, precision=torch.float32):
    """Compares the output and all gradients. The router's comes from this rank's tokens, the experts' from all."""
    x, upstream = torch.randn(2, sum(tokens), SHAPE["hidden"], generator=torch.Generator().manual_seed(seed))
    mine = slice(sum(tokens[: rank.rank]), sum(tokens[: rank.rank + 1]))
    held = slice(layer.experts.local_experts.start, layer.experts.local_experts.stop)

    given = x[mine].to(rank.device, copy=True).requires_grad_()
    with nan_in_new_memory():
        out = (layer if forward is None else forward)(given)
        actual = torch.autograd.grad(out, [given, *layer.parameters()], upstream[mine].to(rank.device))

    state = {name: each.requires_grad_() for name, each in whole_state().items()}
    dense = dense_moe(state, x.requires_grad_(), layer.normalize)
    to_x, to_gate_up, to_down, _ = torch.autograd.grad(dense, [x, *state.values()], upstream, retain_graph=True)
    (to_router,) = torch.autograd.grad(dense[mine], state["router.weight"], upstream[mine])
    expected = (dense[mine], to_x[mine], to_gate_up[held], to_down[held], to_router)
    for ours, theirs in zip((out, *actual), expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.cpu() - theirs).norm() <= TOLERANCE[precision] * theirs.norm()

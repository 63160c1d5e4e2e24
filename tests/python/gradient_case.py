"""A small layer on an exchange, and its gradients worked out in one process without the library."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.nn.functional import one_hot

HIDDEN, TOPK = 16, 3
PER_TOKEN = ("x", "weights", "bias", "second_bias")
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Case:
    tokens: tuple[int, ...] = (9, 0, 5)
    experts: int = 7
    chosen_experts: int = 5  # With three ranks, the last receives nothing.
    weights: str | None = "dispatch"  # Or "combine": the call that is given them.
    dtype: torch.dtype = torch.float32
    learned: tuple[str, ...] = (*PER_TOKEN, "matrices")
    dispatch: dict = field(default_factory=dict)
    sum: str | None = None
    seed: int = 0

    def everyones(self):
        generator = torch.Generator().manual_seed(self.seed)
        total = sum(self.tokens)
        shapes = dict.fromkeys(("x", "bias", "second_bias", "upstream"), (total, HIDDEN))
        shapes |= {"weights": (total, TOPK), "matrices": (self.experts, HIDDEN, HIDDEN)}
        data = {name: (torch.randn(shape, generator=generator) / 2).to(self.dtype) for name, shape in shapes.items()}
        return data | {"ids": torch.randint(-1, self.chosen_experts, (total, TOPK), generator=generator)}

    def share(self, rank, exchange, name):
        """The part of a tensor of `everyones` that is this rank's."""
        if name == "matrices":
            local = exchange.local_experts(experts=self.experts)
            return slice(local.start, local.stop)
        return slice(sum(self.tokens[: rank.rank]), sum(self.tokens[: rank.rank + 1]))

    def inputs(self, rank, exchange):
        mine = {name: each[self.share(rank, exchange, name)] for name, each in self.everyones().items()}
        return SimpleNamespace(
            **{
                name: each.to(rank.device, copy=True).requires_grad_(name in self.learned)
                for name, each in mine.items()
            }
        )

    def layer(self, exchange, x, ids, weights, matrices, bias, second_bias):
        early, late = (weights if self.weights == call else None for call in ("dispatch", "combine"))
        batch = exchange.dispatch(x, ids, early, experts=self.experts, **self.dispatch)
        y = run_experts(batch, matrices)
        return exchange.combine(y, batch, topk_weights=late, bias=(bias, second_bias), sum=self.sum)

    def expected(self):
        data = self.everyones()
        ids = data.pop("ids")
        data = {name: each.double().requires_grad_() for name, each in data.items()}
        results = torch.einsum("th,tkhw->tkw", data["x"], data["matrices"][ids]).tanh()
        factors = (ids >= 0) * (data["weights"] if self.weights else 1)
        out = (results * factors[..., None]).sum(1) + data["bias"] + data["second_bias"]
        out.backward(data["upstream"])
        return {"out": out.detach()} | {name: data[name].grad for name in self.learned}

    def check(self, rank, exchange, layer=None):
        """Runs `layer`, by default this case's, forward and backward, and compares all that it gives."""
        given = self.inputs(rank, exchange)
        arguments = (given.x, given.ids, given.weights, given.matrices, given.bias, given.second_bias)
        with nan_in_new_memory():
            out = (layer or self.layer)(exchange, *arguments)
            out.backward(given.upstream)
        exchange.synchronize()
        for name, whole in self.expected().items():
            actual = out if name == "out" else getattr(given, name).grad
            if whole is None:
                assert actual is None, f"{name} was not used, but has a gradient"
                continue
            expected = whole[self.share(rank, exchange, name)]
            actual = torch.zeros_like(expected) if actual is None else actual.cpu().double()
            bound = TOLERANCE[self.dtype] * whole.abs().max().item()
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=bound, msg=lambda text, name=name: f"{name} of {self}: {text}"
            )


def run_experts(batch, matrices):
    """Multiplies every row, whether or not it holds a token, so that a NaN in any reaches the matrices' gradient."""
    if batch.routing.layout == "slabs":
        return (batch.x[..., None] * matrices[:, None]).sum(2).tanh()
    by_every_expert = (batch.x[:, None, :, None] * matrices).sum(2).tanh()
    if batch.routing.layout == "compact":
        chosen = one_hot(batch.ids + 1, len(matrices) + 1)[..., 1:]
        factors = (chosen if batch.weights is None else chosen * batch.weights[..., None]).sum(1)
    else:
        row = torch.arange(batch.x.shape[0], device=batch.x.device)[:, None]
        factors = (row >= batch.offsets[:-1]) & (row < batch.offsets[1:])
    return (by_every_expert * factors[..., None]).sum(1).to(batch.x.dtype)


def layer_by_replay(exchange, x, ids, weights, matrices, bias, second_bias):
    routing = exchange.dispatch(x.detach(), ids, experts=7).routing
    batch = exchange.dispatch(x, routing, weights)
    half = run_experts(batch, matrices) / 2
    return exchange.combine(half, batch, bias=bias) + exchange.combine(
        half, routing, topk_weights=weights, bias=[None, second_bias]
    )


@contextmanager
def nan_in_new_memory():
    """Deterministic mode has that effect. Its public switch would load the compiler in every rank."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)

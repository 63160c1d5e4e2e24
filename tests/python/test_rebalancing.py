"""Layers with spare slots, against a dense layer and against the same layers without any."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import expertway
import expertway.nn
from dense_layer import SHAPE, check_moe, dense_moe, new_moe, whole_state
from expertway.nn import fixed_weights, rebalance
from support.graphs import capture
from support.peers import options_of, seeded
from support.pool import DEADLINE, new_exchange, shared_exchange

RANKS = 3  # They own 3, 2 and 2 of the experts.


def add_slots(rank, model, slots=2, **options):
    options = options_of(rank, **options)
    return expertway.nn.add_spare_slots(model, slots, rank.group, sms=options["sms"], timeout=options["timeout"])


def layers_in(model):
    return [each for each in model.modules() if isinstance(each, expertway.nn.Experts)]


def favour(rank, model, experts=(0, 1)):
    """Rebalances after a batch that chooses only these two experts, which gives every other rank their replicas."""
    for layer in layers_in(model):
        layer.spare.loads.zero_()
        x = torch.ones(6, layer.hidden, device=rank.device, dtype=layer.down_proj.dtype)
        with torch.no_grad():
            layer(x, torch.tensor([experts] * 6, device=rank.device), torch.ones(6, 2, device=rank.device))
    imbalance = rebalance(model)
    assert imbalance.counted.shape == (len(layers_in(model)),)
    assert imbalance.planned.max() < 1.01
    return imbalance


def replica_rows(layer):
    return int(layer.spare.loads[len(layer.local_experts) :].sum())


def tokens_of(rank, *seed, count=24):
    return torch.randn(count, SHAPE["hidden"], generator=seeded(rank.rank, *seed)).to(rank.device)


def assert_dense(layer, x, state):
    torch.testing.assert_close(layer(x).cpu(), dense_moe(state, x.cpu()), rtol=1e-4, atol=1e-4)


def match_a_dense_layer(rank, max_tokens):
    layer = new_moe(shared_exchange(rank, max_tokens=max_tokens))
    with add_slots(rank, layer):
        check_moe(rank, layer, (9, 0, 5))
        assert replica_rows(layer.experts) == 0
        for experts, owner in [((0, 1), 0), ((5, 6), 2)]:
            assert favour(rank, layer, experts).counted == RANKS
            for tokens in [(24, 20, 22), (24, 0, 5), (0, 1, 0)]:
                check_moe(rank, layer, tokens)
            check_moe(rank, layer, (20, 0, 20), partial(checkpoint, layer, use_reentrant=False))
            assert (replica_rows(layer.experts) > 0) == (rank.rank != owner)


@pytest.mark.parametrize("max_tokens", [None, 24], ids=["exact", "static"])
def test_outputs_and_gradients_match_a_dense_layer(pool, max_tokens):
    pool.run(RANKS, match_a_dense_layer, max_tokens)


def run_under_autocast(rank):
    def forward(x):
        ids, weights = layer.route(x)
        with torch.autocast(rank.device.type, torch.bfloat16):
            return layer.experts(x, ids, weights)

    layer = new_moe(shared_exchange(rank))
    with add_slots(rank, layer):
        favour(rank, layer)
        check_moe(rank, layer, (24, 20, 22), forward, precision=torch.bfloat16)
        return replica_rows(layer.experts)


def test_autocast(node_pool):
    assert sum(node_pool.run(RANKS, run_under_autocast)) > 0


class Skewed(nn.Module):
    """Three layers, of two shapes, whose routers favour rank 0's experts. They use both kinds of checkpoint."""

    def __init__(self, exchange):
        super().__init__()
        torch.manual_seed(0)
        shapes = [SHAPE, SHAPE | {"experts": 6, "width": 16}, SHAPE]
        self.layers = nn.ModuleList(expertway.nn.MoE(exchange, **shape) for shape in shapes)

    def block(self, layer, x):
        scores = layer.router(x)
        best, ids = (scores + 2 * (torch.arange(scores.shape[1], device=x.device) < 2)).topk(2)
        return x + layer.experts(x, ids, best.softmax(-1))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(self.block, layer, x, use_reentrant=layer is self.layers[0])
        return x


def train(rank, slots):
    model = Skewed(shared_exchange(rank))
    model.layers[1].experts.down_proj.requires_grad_(False)
    model.layers[2].experts.requires_grad_(False)
    parallel = expertway.nn.data_parallel(model, rank.group)
    optimizer = torch.optim.SGD(model.parameters(), 2, momentum=0.5, fused=True)
    losses, imbalances, rows = [], [], 0
    with add_slots(rank, model, slots) if slots else nullcontext():
        for step in range(6):
            for part in range(2):
                x = tokens_of(rank, part, count=48).requires_grad_()
                loss = (parallel(x) - x.detach() * 0.8).square().mean()
                loss.backward()
                losses.append(loss.item())
                if slots and step % 2 == 0 and part == 0:  # While gradients are being accumulated.
                    rows += sum(map(replica_rows, layers_in(model)))
                    imbalances.append(rebalance(parallel).counted)
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(losses), {name: each.cpu() for name, each in model.state_dict().items()}, imbalances, rows


def test_training_follows_a_model_without_replicas(pool):
    plain, rebalanced = (pool.run(RANKS, train, slots) for slots in (0, 2))
    for (losses, state, _, _), found in zip(plain, rebalanced, strict=True):
        assert losses[-2] < 0.9 * losses[0]
        torch.testing.assert_close(found[:2], (losses, state), rtol=1e-4, atol=1e-6)
    first, *later = rebalanced[0][2]
    assert torch.stack(later).max() < 1.25 < 2.5 < first.min()
    assert all(rows > 0 for *_, rows in rebalanced[1:])


def change_the_weights(rank):
    layer, x, state = new_moe(shared_exchange(rank)), tokens_of(rank), whole_state()
    with add_slots(rank, layer), torch.no_grad():
        favour(rank, layer)
        assert_dense(layer, x, state)
        state["experts.gate_up_proj"] *= -1
        layer.load_state_dict(state)
        assert_dense(layer, x, state)
        # On one rank only, and unseen by the version counter.
        state["experts.down_proj"][:3] *= 2
        if rank.rank == 0:
            layer.experts.down_proj.data.mul_(2)
        assert_dense(layer, x, state)
        assert rank.rank == 0 or replica_rows(layer.experts) > 0


def test_replicas_follow_any_change_of_the_weights(node_pool):
    node_pool.run(RANKS, change_the_weights)


def infer(rank):
    with torch.inference_mode():
        layer, x, state = new_moe(shared_exchange(rank)), tokens_of(rank), whole_state()
        replicas = add_slots(rank, layer)
    with replicas, patch.object(replicas, "copy_weights", wraps=replicas.copy_weights) as copies:
        with torch.inference_mode(), fixed_weights(layer):
            assert_dense(layer, x, state)
            favour(rank, layer)
            mapping = layer.experts.spare.mapping.clone()
            assert rebalance(layer).counted == 1
            assert torch.equal(layer.experts.spare.mapping, mapping), "no tokens are no reason to drop replicas"
            with expertway.nn.uneven_steps(layer):
                for _ in range((2, 0, 3)[rank.rank]):
                    assert_dense(layer, x, state)
            assert_dense(layer, x, state)
        assert copies.call_count == 2
        with expertway.nn.uneven_steps(layer):
            for _ in range(rank.rank):
                assert_dense(layer, x, state)
        assert copies.call_count == 3
        assert rank.rank == 0 or replica_rows(layer.experts) > 0


def test_fixed_weights_are_copied_once_for_each_plan(node_pool):
    node_pool.run(RANKS, infer)


def overlap_two_steps(rank):
    layer, parts = new_moe(shared_exchange(rank)), [tokens_of(rank, part) for part in range(2)]

    def gradients():
        layer.zero_grad()
        for loss in [layer(x).square().sum() for x in parts]:
            loss.backward()
        return [each.grad for each in layer.parameters()]

    expected = gradients()
    with add_slots(rank, layer):
        favour(rank, layer)
        for block in (nullcontext(), fixed_weights(layer)):
            with block:
                torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-3)


def test_several_forward_passes_may_precede_their_backward_passes(node_pool):
    node_pool.run(RANKS, overlap_two_steps)


def rebalance_within_a_step(rank):
    layer, x = new_moe(shared_exchange(rank)), tokens_of(rank).requires_grad_()
    expected = torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))
    with add_slots(rank, layer):
        loss = checkpoint(layer, x, use_reentrant=True).square().sum()
        favour(rank, layer)
        loss.backward()
        torch.testing.assert_close([each.grad for each in layer.parameters()], expected, rtol=1e-4, atol=1e-3)
        return replica_rows(layer.experts)


def test_a_reentrant_checkpoint_may_span_a_rebalance(node_pool):
    assert sum(node_pool.run(RANKS, rebalance_within_a_step)) > 0


def compile_around(rank):
    torch.compiler.reset()
    layer = new_moe(shared_exchange(rank, timeout=DEADLINE / 2))
    with add_slots(rank, layer, timeout=DEADLINE / 2):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="spare slots"):
            torch.compile(layer, backend="aot_eager", fullgraph=True)(tokens_of(rank))
        compiled = torch.compile(layer, backend="aot_eager")
        check_moe(rank, layer, (20, 20), compiled)
        favour(rank, layer)
        with torch.compiler.set_stance("fail_on_recompile"):
            check_moe(rank, layer, (20, 20), compiled)
        return replica_rows(layer.experts)


def test_the_compiler_leaves_the_experts_out_of_its_graph(node_pool):
    assert sum(node_pool.run(2, compile_around)) > 0


def replay_a_graph(rank):
    layer = new_moe(shared_exchange(rank, max_tokens=24), dtype=torch.bfloat16)
    x = tokens_of(rank).bfloat16()
    out = torch.empty_like(x)
    with add_slots(rank, layer), torch.no_grad():
        layer(x)
        graph = capture(lambda: out.copy_(layer(x)))
        favour(rank, layer)
        layer.experts.down_proj.neg_()
        graph.replay()
        assert rank.rank == 0 or replica_rows(layer.experts) > 0
        assert torch.equal(out, layer(x))


def test_a_graph_follows_the_plan_and_the_weights(gpu_pool):
    gpu_pool.run(RANKS, replay_a_graph)


def make_mistakes(rank):
    exchange = shared_exchange(rank)
    layer, plain, x = new_moe(exchange), new_moe(exchange), tokens_of(rank)

    def rebalance_too_soon(forward):
        out = forward(x)
        favour(rank, layer)
        out.sum().backward()

    def break_the_promise():
        with fixed_weights(layer):
            layer.load_state_dict(whole_state())
            layer(x)

    def step_too_soon():
        with fixed_weights(layer):
            layer(x).sum().backward()
            torch.optim.SGD(layer.parameters(), fused=True).step()

    mistakes = [
        ("no spare slots", lambda: rebalance(plain)),
        ("slots is 0", lambda: add_slots(rank, plain, 0)),
        ("slots is 1.5", lambda: add_slots(rank, plain, 1.5)),
        ("in the group", lambda: expertway.nn.add_spare_slots(plain, 1)),
        ("carry_on=True", lambda: add_slots(rank, new_moe(new_exchange(rank, carry_on=True)))),
        ("spare slots already", lambda: add_slots(rank, layer)),
        ("tolerance is -1", lambda: rebalance(layer, tolerance=-1)),
        ("between a forward pass and its", lambda: rebalance_too_soon(layer)),
        ("between a forward pass and its", lambda: rebalance_too_soon(partial(checkpoint, layer, use_reentrant=False))),
        ("changed within fixed_weights", break_the_promise),
        ("an optimizer would change", step_too_soon),
        ("are torch.float16 on cpu, but their spare slots are torch.float32", lambda: layer.half()(x.half())),
    ]
    with add_slots(rank, layer):
        for message, mistake in mistakes:
            with pytest.raises(expertway.InvalidArgumentError, match=message):
                mistake()
        layer.float().load_state_dict(whole_state())
        check_moe(rank, layer, (20, 20))
    with pytest.raises(expertway.Error, match="storage"):
        add_slots(rank, plain, 1 + rank.rank)


def test_mistakes_are_named_and_lose_nothing(cpu_pool):
    cpu_pool.run(2, make_mistakes)

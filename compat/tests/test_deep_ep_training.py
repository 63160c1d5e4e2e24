"""The call sequences of Megatron-LM and torchtitan, forward and backward, against a dense layer."""

import pytest
import torch
from trips import EXPERTS, MAX_TOKENS, Trip, gain, v1_buffer, v2_buffer

import deep_ep
from deep_ep.utils import EventHandle, EventOverlap


class V1Calls:
    """Megatron-LM's main branch. It replaces its buffer when the hints grow."""

    def __init__(self, rank):
        self.rank = rank
        self.renew()

    def renew(self):
        config = deep_ep.Buffer.get_dispatch_config(self.rank.size)
        sizes = (
            config.get_nvl_buffer_size_hint(512, self.rank.size),
            config.get_rdma_buffer_size_hint(512, self.rank.size),
        )
        self.buffer = v1_buffer(self.rank, *sizes)
        assert (self.buffer.group, self.buffer.num_nvl_bytes, self.buffer.num_rdma_bytes) == (self.rank.group, *sizes)

    def call(self, name, *arguments, **options):
        streams = {"previous_event": EventOverlap(EventHandle()), "async_finish": True, "allocate_on_comm_stream": True}
        *results, event = getattr(self.buffer, name)(*arguments, **options, **streams)
        event.current_stream_wait()
        return results

    def dispatch(self, x, ids, weights):
        per_rank, per_block, per_expert, in_rank = self.call("get_dispatch_layout", ids, EXPERTS)
        x, ids, weights, _, handle = self.call(
            "dispatch", x, None, per_rank, per_block, in_rank, per_expert, ids, weights
        )
        return x, ids, weights, handle


class V2Calls:
    """Megatron-LM's development branch, and torchtitan."""

    def __init__(self, rank):
        self.rank = rank
        self.renew()

    def renew(self):
        size = deep_ep.ElasticBuffer.get_buffer_size_hint(self.rank.group, MAX_TOKENS, 256, num_topk=3)
        self.buffer = v2_buffer(self.rank, num_bytes=size, deterministic=True, explicitly_destroy=True)
        assert (self.buffer.num_bytes, self.buffer.num_max_tokens_per_rank) == (size, MAX_TOKENS)

    def call(self, name, *arguments, **options):
        streams = {"previous_event": self.buffer.capture(), "async_with_compute_stream": True}
        sms = options["handle"].num_sms if "handle" in options else 4
        *results, event = getattr(self.buffer, name)(*arguments, num_sms=sms, **options, **streams)
        event.current_stream_wait()
        return results

    def dispatch(self, x, ids, weights):
        return self.call("dispatch", x, ids, weights, num_experts=EXPERTS, expert_alignment=1)


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, calls, x, ids, weights):
        x, ids, weights, ctx.handle = calls.dispatch(x, ids, weights)
        ctx.calls = calls
        return x, ids, weights, ctx.handle

    @staticmethod
    def backward(ctx, x_grad, _ids, weights_grad, _handle):
        x_grad, weights_grad = ctx.calls.call("combine", x_grad, handle=ctx.handle, topk_weights=weights_grad)
        return None, x_grad, None, weights_grad


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, calls, y, handle):
        ctx.calls, ctx.handle = calls, handle
        return calls.call("combine", y, handle=handle)[0]

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.calls.call("dispatch", grad.contiguous(), handle=ctx.handle)[0], None


def experts(x, ids, weights, first=0):
    return (x[:, None] * gain(first + ids)[..., None] / 4).tanh().mul((weights * (ids >= 0))[..., None]).sum(1)


def two_layers(rank, kind):
    calls = kind(rank)
    trips = [Trip(rank, seed, [20, 0, 7, 13], dtype=torch.float32) for seed in range(2)]
    leaves = [each.requires_grad_() for each in (trips[0].x, trips[0].weights, trips[1].weights)]
    ours = dense = leaves[0]
    for trip in trips:
        dense = experts(dense, trip.ids, trip.weights)
        x, ids, weights, handle = Dispatch.apply(calls, ours, trip.ids, trip.weights)
        ours = Combine.apply(calls, experts(x, ids, weights, trip.first), handle)
    calls.renew()
    grad = torch.randn_like(ours)
    results = [(out, *torch.autograd.grad((out * grad).sum(), leaves)) for out in (ours, dense)]
    for name, got, want in zip(("output", "x", "first weights", "second weights"), *results, strict=True):
        assert torch.allclose(got, want, rtol=1e-4, atol=1e-4), f"{name} is off by {(got - want).abs().max()}"


@pytest.mark.parametrize("kind", [V1Calls, V2Calls])
def test_gradients_through_handles_that_outlive_their_buffer(pool, kind):
    pool.run(4, two_layers, kind)

"""As in DeepEP, no call enters the autograd graph."""

import torch

import deep_ep


def dispatch_rows_that_require_grad(rank):
    x = torch.ones(2, 256, dtype=torch.bfloat16, device=rank.device, requires_grad=True)
    ids = torch.tensor([[0, 1], [1, 0]], device=rank.device)
    weights = torch.ones(2, 2, device=rank.device, requires_grad=True)

    v1 = deep_ep.Buffer(rank.group, device=rank.device)
    slabs, _, handle, _, _ = v1.low_latency_dispatch(x, ids, 2, 2, use_fp8=False)
    results = [slabs, v1.low_latency_combine(slabs, ids, weights, handle)[0]]
    v1.destroy()

    v2 = deep_ep.ElasticBuffer(rank.group, num_max_tokens_per_rank=2, hidden=256, device=rank.device)
    rows, _, row_weights, handle, _ = v2.dispatch(x, ids, weights, num_experts=2)
    results += [rows, row_weights, v2.combine(rows.detach().requires_grad_(), handle)[0]]
    v2.destroy()
    return [each.requires_grad for each in results]


def test_results_have_no_history(node_pool):
    assert node_pool.run(2, dispatch_rows_that_require_grad) == [[False] * 5] * 2

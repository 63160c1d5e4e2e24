"""The experts of `expertway.nn` behind torch.distributed's all-to-all, as training frameworks usually have them.

A row crosses once per choice. It is sorted by expert before it leaves, and again among the ranks' rows on arrival.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from expertway.nn import Experts


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


class _Permute(torch.autograd.Function):
    """A gather both ways. The backward pass of `index_select` would clear its result and then add to it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.index_select(0, ctx.inverse), None, None


def all_to_all_experts(layer: Experts, group: dist.ProcessGroup, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What `layer(x, ids, weights)` gives, if the experts divide evenly."""
    ranks, local = group.size(), len(layer.local_experts)
    order = ids.flatten().argsort(stable=True)
    my_counts = torch.bincount(ids.flatten(), minlength=layer.experts).view(ranks, local)
    their_counts = torch.empty_like(my_counts)
    dist.all_to_all_single(their_counts, my_counts, group=group)
    sent, received = torch.stack([my_counts.sum(1), their_counts.sum(1)]).tolist()
    arrived = _AllToAll.apply(x.index_select(0, order // layer.topk), sent, received, group)

    experts = torch.arange(local, device=x.device).repeat(ranks)
    by_expert = experts.repeat_interleave(their_counts.flatten(), output_size=sum(received)).argsort(stable=True)
    by_rank = by_expert.argsort()
    y = layer.apply_locally(_Permute.apply(arrived, by_expert, by_rank), their_counts.sum(0).cumsum(0).int())

    returned = _AllToAll.apply(_Permute.apply(y, by_rank, by_expert), received, sent, group)
    by_token: Tensor = _Permute.apply(returned, order.argsort(), order).view(len(x), layer.topk, layer.hidden)
    return (weights.to(x.dtype)[:, None] @ by_token).squeeze(1)

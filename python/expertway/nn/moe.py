"""A whole layer: a router that every rank has, and experts that they share out."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from expertway._native import InvalidArgumentError
from expertway.exchange import Exchange
from expertway.nn.experts import Experts


class MoE(nn.Module):
    """Sends each token to the `topk` experts that a linear router scores highest. See `Experts` for the arguments.

    The weights are the softmax of the chosen scores, or without `normalize` their part of the softmax of all.
    """

    def __init__(
        self,
        exchange: Exchange,
        *,
        experts: int,
        topk: int,
        hidden: int,
        width: int,
        normalize: bool = True,
        activation: Callable[[Tensor], Tensor] = silu,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.experts = Experts(
            exchange, experts=experts, topk=topk, hidden=hidden, width=width, activation=activation, dtype=dtype
        )
        self.router = nn.Linear(hidden, experts, bias=False, device=exchange.device, dtype=dtype)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and float32 weights, both [tokens, topk]."""
        scores = self.router(tokens).float()
        best, ids = scores.topk(self.experts.topk)
        return ids, best.softmax(-1) if self.normalize else scores.softmax(-1).gather(-1, ids)

    def forward(self, x: Tensor) -> Tensor:
        """From [..., hidden] to the same shape."""
        if x.dim() == 0 or x.shape[-1] != self.experts.hidden:
            raise InvalidArgumentError(f"x has shape {list(x.shape)}; expected [..., {self.experts.hidden}]")
        tokens = x.reshape(-1, self.experts.hidden)
        out: Tensor = self.experts(tokens, *self.route(tokens))
        return out.view(x.shape)

"""The gradients of a call. A dispatch's come home in a combine, and a combine's go out in a replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from expertway._native import MismatchError, PeerTimeoutError, Routing

if TYPE_CHECKING:
    from expertway.exchange import Exchange

ROW_TYPES = (torch.bfloat16, torch.float16, torch.float32)
"""What a combine can sum, and so the rows that can have gradients."""

_NARROW_ROW = 8  # 16 bytes of BF16, the least that moves as whole vectors.
_DISTINCT_CALLS = 64


@dataclass(frozen=True)
class Call:
    """What the backward pass keeps of a dispatch or a combine. Its methods are collective."""

    exchange: "Exchange"
    routing: Routing
    number: int
    """Among the exchange's calls, and so the same on every rank."""
    sms: int | None
    foreign_weights: bool = False

    def dispatch_gradients(self, rows: Tensor | None, weights: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """From the gradients of `batch.x` and `batch.weights` to the inputs'. None is one that is not wanted."""
        with self._in_step(rows is not None, weights is not None):
            return self._bring_home(rows, weights)

    def combine_gradients(
        self, gradient: Tensor, y: Tensor | None, weights: Tensor | None, late: bool
    ) -> tuple[Tensor, Tensor | None]:
        """From the output's gradient to those of the rows and, if `y` is given, of the weights.

        `weights` are those that the sum applied, if any: `topk_weights` if `late`, and otherwise the batch's.
        """
        with self._in_step(late, late and y is not None):
            if weights is None:
                return self._send_out(gradient, None)[0], None
            if late:
                rows, row_weights = self._send_out(gradient, weights)
                to_weights = None if y is None else self._bring_home(None, _row_products(rows, y))[1]
            else:
                # The ones arrive only in rows that hold a token. The others may have NaN in `y` and `weights`.
                rows, ones = self._send_out(gradient, weights.new_ones(self.routing.tokens, self.routing.topk))
                assert ones is not None
                empty = ones == 0
                row_weights = weights.masked_fill(empty, 0)
                to_weights = None if y is None else _row_products(rows, y).masked_fill_(empty, 0)
            assert row_weights is not None
            return rows.mul_(row_weights.unsqueeze(-1)), to_weights

    def _send_out(self, gradient: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        options = {"zero": "unused", "sms": self.sms}
        rows, _, row_weights, _, _ = self.exchange._native.dispatch(gradient, self.routing, weights, options)
        return rows, row_weights

    def _bring_home(self, rows: Tensor | None, values: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        routing, device = self.routing, self.exchange.device
        shape = (routing.tokens, routing.topk)
        at_home = None if values is None else torch.empty(shape, dtype=torch.float32, device=device)
        options = {"values": values, "out_values": at_home, "add_values": self.foreign_weights, "sms": self.sms}
        sums = self.exchange._native.combine(self._blank_rows() if rows is None else rows, routing, None, options)
        return None if rows is None else sums, at_home

    def _blank_rows(self) -> Tensor:
        """Values travel only beside rows, so these are as narrow as the exchange allows."""
        row = torch.zeros(self.exchange.hidden or _NARROW_ROW, dtype=torch.bfloat16, device=self.exchange.device)
        slabs = [self.routing.local_experts] if self.routing.layout == "slabs" else []
        return row.expand(*slabs, self.routing.rows, -1)

    @contextmanager
    def _in_step(self, first_choice: bool, second_choice: bool) -> Iterator[None]:
        """Fails unless every rank is differentiating this same call, with the same two choices.

        The gradients of two calls on one batch look alike, and would be mixed up silently. Ranks compare the `experts`
        of every dispatch without the host's help, so one without tokens carries these facts in that number.
        """
        exchange = self.exchange
        no_rows = torch.empty(0, exchange.hidden or _NARROW_ROW, dtype=torch.bfloat16, device=exchange.device)
        no_ids = torch.empty(0, exchange.topk or 1, dtype=torch.int32, device=exchange.device)
        facts = 1 + 4 * (self.number % _DISTINCT_CALLS) + 2 * first_choice + second_choice
        try:
            exchange._native.dispatch(no_rows, no_ids, None, {"experts": facts, "max_tokens": 1, "sms": 1})
            yield
        except (MismatchError, PeerTimeoutError) as error:
            raise type(error)(
                f"the backward pass of call {self.number} failed on rank {exchange.rank}. Every rank must run it, and "
                f"the same arguments must have requires_grad on all, even on those without tokens. The cause: {error}"
            ) from None


def _row_products(rows: Tensor, others: Tensor) -> Tensor:
    """In FP32 throughout, since FP16 products overflow under loss scaling."""
    return rows.to(torch.float32, copy=True).mul_(others).sum(-1)

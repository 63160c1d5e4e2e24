"""The check of a combine: it is repeated on a copy with the channels reversed, and must give the same bits.

A checksum of rounded sums would need a tolerance, in which small damage hides. But each channel is summed by itself in
a fixed order, so the repetition is exact, while every number takes another place in its row, its slot and its warp.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from expertway import _native
from expertway.debug.checksums import bits
from expertway.debug.findings import Call, first_of
from expertway.debug.inputs import LentRows
from expertway.routing import routes, sent_ids


def _differ(one: Tensor, other: Tensor) -> Tensor:
    """Which NaN a sum gives is not defined."""
    wrong = bits(one) != bits(other)
    return wrong & ~(one.isnan() & other.isnan()) if wrong.any() else wrong


class CombineCheck:
    """Its arguments are those of the call."""

    def __init__(
        self, call: Call, y: Tensor, routing: _native.Routing, weights: Tensor | None, options: Mapping[str, Any]
    ) -> None:
        self.call = call
        self._y, self._routing, self._weights, self._options = y, routing, weights, options
        bias = options.get("bias")
        self._biases = [each for each in (bias if isinstance(bias, list | tuple) else [bias]) if torch.is_tensor(each)]
        self._saved_biases: list[Tensor] = []

    def send(self, shadow: _native.Exchange) -> None:
        values = self._options.get("out_values")
        self._values = None if values is None else torch.empty_like(values)
        self._reversed_biases = [bias.new_empty(bias.shape) for bias in self._biases]
        options = {**self._options, "bias": self._reversed_biases, "out": None, "out_values": self._values}
        self.pending = shadow.send_combine(self._y.detach().flip(-1), self._routing, self._weights, options)

    def lend(self) -> LentRows:
        source, token, rows = routes(self._routing)
        index, column = (rows >= 0).nonzero(as_tuple=True)
        return LentRows("y", self._y, rows[index, column], source[index], token[index])

    def prepare(self) -> None:
        """The receive half reads the biases, and overwrites one that is also `out`."""
        self._saved_biases = [bias.detach().clone() for bias in self._biases]

    def receive(self) -> None:
        for reversed_bias, bias in zip(self._reversed_biases, self._saved_biases, strict=True):
            reversed_bias.copy_(bias.flip(-1))
        self.pending.receive()

    @staticmethod
    def outputs(result: Any) -> dict[str, Tensor | None]:
        return {"out": result}

    def verify(self, result: Any, masked: Collection[int]) -> None:
        pairs = {"out": (result.detach(), self.pending.result().flip(-1))}
        if self._values is not None:
            pairs["out_values"] = (self._options["out_values"].detach(), self._values)
        wrong = {name: _differ(*pair) for name, pair in pairs.items()}
        bad = torch.stack([each.any(1) for each in wrong.values()]).any(0)
        if masked:
            bad &= ~torch.isin(owners := self._owners(), owners.new_tensor(list(masked))).any(1)
        if (token := first_of(bad)) is None:
            return
        name = next(name for name in wrong if wrong[name][token].any())
        column = first_of(wrong[name][token])
        got, repeated = (each[token, column].item() for each in pairs[name])
        ranks = sorted(set(self._owners()[token].tolist()) - {-1})
        raise self.call.error(
            f"{name}[{token}, {column}] is {got!r}, but a repetition gave {repeated!r}; "
            f"token {token} has its experts on ranks {ranks} (bad rows: {int(bad.sum())})",
            token,
            self.call.rank,
            token,
        )

    def _owners(self) -> Tensor:
        """[tokens, topk]: the rank of each choice, or -1."""
        routing, ids = self._routing, sent_ids(self._routing)
        firsts = [_native.expert_range(routing.experts, routing.ranks, rank)[0] for rank in range(routing.ranks)]
        return torch.bucketize(ids, ids.new_tensor(firsts), right=True) - 1

"""The check of a combine: it is repeated on a copy with the channels reversed, and must give the same bits.

A checksum of rounded sums would need a tolerance, in which small damage hides. But each channel is summed by itself in
a fixed order, so the repetition is exact, while every number takes another place in its row, its slot and its warp.

Both would agree about a row that goes to the wrong token, or to none. So in the repetition each row also takes home a
label that says whose it is, mixed into the low bits of its `values`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from expertway import _native
from expertway.autograd.arguments import biases
from expertway.debug.casts import FP8_GROUP
from expertway.debug.checksums import bits
from expertway.debug.choices import Choices
from expertway.debug.findings import Call, first_of
from expertway.debug.inputs import LentRows
from expertway.options import word
from expertway.routing import sent_ids

_LABELS = 4_194_301  # A prime below 2^22, so that labels change no exponent.


def _labels(source: Tensor | int, token: Tensor, column: Tensor) -> Tensor:
    """Never zero, which is what an unused slot may hold."""
    return (((token * 128 + column) * 131 + source) % _LABELS + 1).int()


def _differ(one: Tensor, other: Tensor) -> Tensor:
    """Which NaN a sum gives is not defined."""
    wrong = bits(one) != bits(other)
    return wrong & ~(one.isnan() & other.isnan()) if wrong.any() else wrong


class CombineCheck:
    """Its arguments are those of the call."""

    def __init__(
        self, call: Call, y: Tensor, routing: _native.Routing, weights: Tensor | None, options: Mapping[str, Any]
    ) -> None:
        if options.get("signals") is not None:
            raise _native.InvalidArgumentError(
                "debug mode reads y and waits on the host, so it cannot check a combine with signals; "
                "wait for the producer instead, or turn debug off"
            )
        self.call = call
        self._y, self._routing, self._weights, self._options = y, routing, weights, options
        self._biases = [each for each in biases(options) if torch.is_tensor(each)]

    def send(self, shadow: _native.Exchange) -> None:
        routing = self._routing
        self._choices = Choices.of(routing)
        self._reversed_biases = [bias.new_empty(bias.shape) for bias in self._biases]
        self._returned = self._y.new_empty((routing.tokens, routing.topk), dtype=torch.float32)
        options = {
            **self._options,
            "bias": self._reversed_biases,
            "out": None,
            "values": self._values(),
            "out_values": self._returned,
            "add_values": not self._labelled(),
        }
        self.pending = shadow.send_combine(self._reverse(self._y.detach()), routing, self._weights, options)

    def lend(self) -> LentRows:
        return LentRows("y", self._y, self._choices.row, self._choices.source, self._choices.token)

    def prepare(self) -> None:
        """The receive half reads the biases, and overwrites one that is also `out`."""
        self._saved_biases = [bias.detach().clone() for bias in self._biases]

    def receive(self) -> None:
        with torch.inference_mode():  # The send half may have made them in it.
            for reversed_bias, bias in zip(self._reversed_biases, self._saved_biases, strict=True):
                reversed_bias.copy_(self._reverse(bias))
        self.pending.receive()

    @staticmethod
    def outputs(result: Any) -> dict[str, Tensor | None]:
        return {"out": result}

    def verify(self, result: Any) -> None:
        owners, given = self._owners(), self._options.get("out_values")
        values = torch.zeros_like(self._returned) if given is None else given.detach()
        pairs = {
            "out": (result.detach(), self._reverse(self.pending.result())),
            "out_values": (values, self._unlabel(owners)),
        }
        wrong = {name: _differ(*pair) for name, pair in pairs.items()}
        bad = torch.stack([each.any(1) for each in wrong.values()]).any(0)
        if (token := first_of(bad)) is None:
            return
        name = "out_values" if wrong["out_values"][token].any() else "out"
        column = first_of(wrong[name][token])
        if name == "out_values" and given is None:
            problem = f"out[{token}] lacks the row of its choice {column}, which was lost or went to another token"
        else:
            got, repeated = (each[token, column].item() for each in pairs[name])
            problem = f"{name}[{token}, {column}] is {got!r}, but a repetition gave {repeated!r}"
        ranks = sorted(set(owners[token].tolist()) - {-1})
        problem += f"; token {token} has its experts on ranks {ranks} (bad rows: {int(bad.sum())})"
        raise self.call.error(problem, token, self.call.rank, token)

    def _reverse(self, rows: Tensor) -> Tensor:
        """Channels that share an FP8 scale stay together, so a short last group is reversed by itself."""
        short = rows.shape[-1] % FP8_GROUP
        if not short or word(self._options.get("quantize")) != "fp8":
            return rows.flip(-1)
        return torch.cat([rows[..., :-short].flip(-1), rows[..., -short:].flip(-1)], -1)

    def _labelled(self) -> bool:
        """Values that are added over the ranks cannot carry labels."""
        added = self._options.get("add_values") and self._options.get("values") is not None
        return not (added and self._routing.layout == "compact")

    def _values(self) -> Tensor:
        """The caller's, or zeros, with the labels."""
        compact = self._routing.layout == "compact"
        shape = (self._routing.rows, self._routing.topk) if compact else self._y.shape[:-1]
        values = self._y.new_zeros(shape, dtype=torch.float32)
        if (given := self._options.get("values")) is not None:
            values.copy_(given.detach())
        if self._labelled():
            source, token, column, row = self._choices
            index = row * self._routing.topk + column if compact else row
            bits(values).view(-1)[index] ^= _labels(source, token, column)
        return values

    def _unlabel(self, owners: Tensor) -> Tensor:
        """The repetition's `out_values`, without the labels that they should have."""
        returned = bits(self._returned).clone()
        if self._labelled():
            token, column = (owners >= 0).nonzero(as_tuple=True)
            returned[token, column] ^= _labels(self.call.rank, token, column)
        return returned.view(torch.float32)

    def _owners(self) -> Tensor:
        """[tokens, topk]: the rank of each choice, or -1."""
        routing, ids = self._routing, sent_ids(self._routing)
        firsts = [_native.expert_range(routing.experts, routing.ranks, rank)[0] for rank in range(routing.ranks)]
        return torch.bucketize(ids, ids.new_tensor(firsts), right=True) - 1

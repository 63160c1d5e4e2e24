"""What a dispatch returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from expertway._native import Routing


class Batch(NamedTuple):
    """The rows that this rank's experts received. To free them but still combine or replay, keep only `routing`."""

    x: Tensor
    scales: Tensor | None
    weights: Tensor | None
    """float32, one per row; [rows, topk] if compact."""
    ids: Tensor | None
    """Compact only: [rows, topk] local expert ids, and -1 for other ranks' and in unused rows."""
    routing: Routing

    @property
    def counts(self) -> Tensor:
        """int32 [local experts]: the rows of each expert."""
        return self.routing.counts

    @property
    def offsets(self) -> Tensor:
        """int32 [local experts + 1]: each expert's first row, then the end."""
        return self.routing.offsets


class Routes(NamedTuple):
    """The tokens that a rank received, ordered by home rank and then by token. All int64."""

    source: Tensor
    """[received]: each token's home."""
    token: Tensor
    """[received]: its index there."""
    rows: Tensor
    """[received, topk]: the row of each choice (slabs counted end to end), or -1 if it is not on this rank."""


def routes(batch: Batch | Routing) -> Routes:
    """Says where each received row came from. Waits for the device."""
    routing = batch.routing if isinstance(batch, Batch) else batch
    tokens = routing.source_tokens.long()
    source = torch.repeat_interleave(tokens)
    token = torch.arange(len(source), device=source.device) - (tokens.cumsum(0) - tokens)[source]
    # The fields of `Route` in src/core/records.hpp. Unused entries are sent to a spare column.
    row, packed = routing.routes[: len(source)].long().unbind(-1)
    column = torch.where(row >= 0, packed >> 16 & 0xFF, routing.topk)
    rows = row.new_full((len(source), routing.topk + 1), -1).scatter_(1, column, row)[:, :-1]
    here = row[:, 0] >= 0
    return Routes(source[here], token[here], rows[here])

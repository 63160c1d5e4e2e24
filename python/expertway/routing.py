"""Reading a batch's routing. These decode the records of src/core/records.hpp with torch operations."""

from typing import NamedTuple

import torch
from torch import Tensor

from expertway._native import Routing
from expertway.batch import Batch


def _routing(batch: Batch | Routing) -> Routing:
    return batch.routing if isinstance(batch, Batch) else batch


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
    routing = _routing(batch)
    tokens = routing.source_tokens.long()
    source = torch.repeat_interleave(tokens)
    token = torch.arange(len(source), device=source.device) - (tokens.cumsum(0) - tokens)[source]
    # Unused entries are sent to a spare column.
    row, packed = routing.routes[: len(source)].long().unbind(-1)
    column = torch.where(row >= 0, packed >> 16 & 0xFF, routing.topk)
    rows = row.new_full((len(source), routing.topk + 1), -1).scatter_(1, column, row)[:, :-1]
    here = row[:, 0] >= 0
    return Routes(source[here], token[here], rows[here])


def sent_ids(batch: Batch | Routing) -> Tensor:
    """int32 [tokens, topk]: the ids that this rank dispatched."""
    routing = _routing(batch)
    packed = routing.choices[..., 1]
    owner, local_expert = packed >> 16, packed & 0xFFFF
    each, crowded = divmod(routing.experts, routing.ranks)
    return torch.where(owner < 0, -1, owner * each + owner.clamp(max=crowded) + local_expert)


def source_ends(batch: Batch | Routing) -> Tensor:
    """int32 [ranks]: the running count of the tokens received from each rank, in any layout."""
    routing = _routing(batch)
    if (counted := routing.source_ends) is not None:
        return counted
    received = (routing.routes[:, 0, 0] >= 0).cumsum(0, dtype=torch.int32)
    return torch.nn.functional.pad(received, (1, 0))[routing.source_tokens.cumsum(0)]

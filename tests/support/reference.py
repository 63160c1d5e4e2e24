"""Dispatch and combine in one process, from the documented rules alone. It uses nothing of the library.

`ids` is always a list with each rank's [tokens, topk] expert ids. Everything is on the CPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

SCALE_GROUP = 128
FP8_MAX = 448.0


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def expert_bounds(experts, ranks):
    """Rank r holds the experts from bounds[r] up to bounds[r + 1]."""
    sizes = [len(range(rank, experts, ranks)) for rank in range(ranks)]
    return [sum(sizes[:rank]) for rank in range(ranks + 1)]


def owners(ids, experts, ranks):
    """The rank that holds each choice of one [tokens, topk] tensor, or -1."""
    return torch.bucketize(ids.long().contiguous(), torch.tensor(expert_bounds(experts, ranks)), right=True) - 1


def starts(sizes):
    """Where each of a run of blocks starts, then the end."""
    return pad(sizes.cumsum(0), (1, 0))


class Placement(NamedTuple):
    """What one rank receives. The first five fields have an entry per choice, by expert, home, token and column."""

    expert: Tensor  # Local.
    home: Tensor
    token: Tensor  # Counted through all ranks' batches.
    column: Tensor
    row: Tensor  # Slabs are counted end to end.
    counts: Tensor
    offsets: Tensor
    rows: int  # Needed with exact sizes; per expert, for slabs.


def place(ids, experts, rank, layout="grouped", alignment=1, slab_rows=None):
    """`slab_rows` is the static size of a slab, or None for exact sizes."""
    first, end = expert_bounds(experts, len(ids))[rank : rank + 2]
    everyones = torch.cat(ids).long()
    token, column = ((everyones >= first) & (everyones < end)).nonzero(as_tuple=True)
    expert, order = (everyones[token, column] - first).sort(stable=True)
    token, column = token[order], column[order]
    home = torch.repeat_interleave(torch.tensor([len(each) for each in ids]))[token]
    counts = torch.bincount(expert, minlength=end - first)
    if layout == "slabs":
        rows = round_up(max(counts.tolist(), default=0), alignment)
        offsets = torch.arange(end - first + 1) * (rows if slab_rows is None else slab_rows)
    else:
        offsets = starts(round_up(counts, alignment))
        rows = int(offsets[-1])
    row = offsets[expert] + torch.arange(len(expert)) - starts(counts)[expert]
    if layout == "compact":
        received, row = token.unique(return_inverse=True)
        rows = len(received)
    return Placement(expert, home, token, column, row, counts, offsets, rows)


def cast_fp8(x, scale_format="float"):
    """E4M3 rows and their scales, one per 128 channels."""
    tokens, hidden = x.shape
    count = round_up(hidden, SCALE_GROUP) // SCALE_GROUP
    groups = pad(x.float(), (0, -hidden % SCALE_GROUP)).view(tokens, count, SCALE_GROUP)
    largest = groups.abs().amax(-1).clamp(min=1e-4)
    scales = largest * torch.tensor(1 / FP8_MAX)
    factors = torch.full_like(largest, FP8_MAX) / largest
    if scale_format != "float":
        fraction, exponent = torch.frexp(scales)
        exponent = exponent - (fraction == 0.5).int()
        scales = torch.exp2(exponent.double()).float()
        factors = 1 / scales
        if scale_format == "ue8m0":
            packed = pad(exponent + 127, (0, -count % 4)).to(torch.uint8)
            scales = packed.flatten().view(torch.int32).view(tokens, round_up(count, 4) // 4)
    scaled = (groups * factors[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1)[:, :hidden]
    return scaled.contiguous().to(torch.float8_e4m3fn), scales


def fma(a, b, c):
    """a * b + c of float32 values, rounded once."""
    product, c = a.double() * b.double(), c.double()
    total = product + c
    # The product is exact but the sum may not be. Rounding it to odd keeps the second rounding from mattering.
    part = total - product
    lost = (product - (total - part)) + (c - part)
    nudge = (lost != 0) & (total.view(torch.int64) & 1 == 0) & total.isfinite()
    if nudge.any():
        total = torch.where(nudge, torch.nextafter(total, lost * torch.inf), total)
    return total.float()


def combine(rows, owner, weights=None, order="by_rank", bias=(), one_row_per_rank=False, sites=None, link=None):
    """One home's output.

    `rows` is [tokens, topk, hidden], the result for each choice, and `owner` is [tokens, topk] from `owners`.
    `one_row_per_rank` is for the compact layout, where a rank's row counts once however many columns name it.
    `sites` gives for each rank the lowest of those whose sums a relay adds up.
    `link` gives what arrives of float32 rows that are sent. By default they are rounded to the rows' type.
    """
    tokens, topk, hidden = rows.shape
    every_column = torch.arange(topk)
    if one_row_per_rank and order == "at_home":
        order = "by_column"

    def accumulate(total, row, weight=None):
        """`link`'s rows can be too large for float32."""
        if weight is None and row.dtype == torch.float32:
            return total + row
        return fma(row, torch.ones(()) if weight is None else weight, total)

    def add(total, chosen):
        if one_row_per_rank:
            chosen = chosen & (last_column == every_column)
        for column in chosen.any(0).nonzero().flatten().tolist():
            live = chosen[:, column].nonzero().flatten()
            row = rows[live, column].float()
            row = link(row) if link and order == "at_home" else row
            total[live] = accumulate(total[live], row, None if weights is None else weights[live, column, None])
        return total

    def add_partials(total, among, group, partial):
        """Adds `partial(chosen)`, rounded, for each group of the columns `among`."""
        turn = torch.where(among, {"by_rank": group, "by_column": last_column_of(group)}[order], -1)
        for now in turn[turn >= 0].unique().tolist():
            # A sum that starts from +0 is never -0, so the zeros of the tokens that were not chosen change nothing.
            sums = partial(turn == now)
            total = accumulate(total, link(sums) if link else sums.to(rows.dtype).float())
        return total

    def rank_sum(chosen):
        return add(torch.zeros(tokens, hidden), chosen)

    def site_sum(chosen):
        return add_partials(torch.zeros(tokens, hidden), chosen, owner, rank_sum)

    def last_column_of(group):
        return ((group[:, :, None] == group[:, None, :]) * every_column).amax(-1)

    last_column = last_column_of(owner)
    total = torch.zeros(tokens, hidden)
    for term in bias:
        total = total + term.float()
    if order == "at_home":
        return add(total, owner >= 0).to(rows.dtype)
    if sites is None or sites == list(range(len(sites))):
        return add_partials(total, owner >= 0, owner, rank_sum).to(rows.dtype)
    return add_partials(total, owner >= 0, torch.tensor([*sites, -1])[owner], site_sum).to(rows.dtype)

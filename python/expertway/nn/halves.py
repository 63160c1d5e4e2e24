"""Parts a batch into the rows of a rank's own experts and those of its spare slots, whose weights lie elsewhere."""

from typing import Any

import torch
from torch import Tensor

from expertway._native import Routing


class Halves:
    """A grouped product starts at row 0, so the second half must too. The first `own` slots make the first half."""

    def __init__(self, routing: Routing, own: int) -> None:
        ends, counts = routing.ends, routing.host_counts
        self._start = ends[own - 1]
        self._host_start = None if counts is None else sum(counts[:own])
        self.ends = ends[:own], ends[own:] - self._start

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """With static sizes only the device knows the border, so each half is as long as `rows`."""
        if self._host_start is not None:
            return rows.split_with_sizes([self._host_start, len(rows) - self._host_start])
        halves: tuple[Tensor, ...] = _Split.apply(self._start, rows)
        return halves

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        if self._host_start is not None:
            return torch.cat([first, second])
        rows: Tensor = _Join.apply(self._start, first, second)
        return rows


# Beyond its last group a product leaves anything, NaN included, in its result and in the gradient of its rows. So the
# halves' gradients must be selected from and never added, which makes these two each other's backward pass.
def _split(start: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    index = torch.arange(len(rows), device=rows.device)
    return rows, rows.index_select(0, (index + start).clamp_(max=len(rows) - 1))


def _join(start: Tensor, first: Tensor, second: Tensor) -> Tensor:
    index = torch.arange(len(first), device=first.device) - start
    moved = second.index_select(0, index.clamp(min=0))
    return torch.where(index[:, None] < 0, first, moved, out=moved)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.start = start
        return _split(start, rows)

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> Any:
        return None, _join(ctx.start, first, second)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, first: Tensor, second: Tensor) -> Tensor:
        ctx.start = start
        return _join(start, first, second)

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> Any:
        return None, *_split(ctx.start, rows)

"""torch's grouped product as an operator that the compiler does not look into.

The compiler cannot trace the backward pass of `grouped_mm` when the number of rows depends on data.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


@torch.library.custom_op("expertway::grouped_mm", mutates_args=())
def opaque_grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """[rows, k] by [groups, k, n]."""
    return grouped_mm(rows.contiguous(), matrices, offs=ends)


@torch.library.custom_op("expertway::grouped_outer_sums", mutates_args=())
def _outer_sums(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[rows, n] and [rows, k] give [groups, n, k]."""
    return grouped_mm(left.contiguous().mT, right.contiguous(), offs=ends)


def _record(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, ends = ctx.saved_tensors
    return (
        opaque_grouped_mm(gradient, matrices.mT, ends) if ctx.needs_input_grad[0] else None,
        _outer_sums(gradient, rows, ends).mT if ctx.needs_input_grad[1] else None,
        None,
    )


opaque_grouped_mm.register_fake(lambda rows, matrices, ends: rows.new_empty(rows.shape[0], matrices.shape[2]))
opaque_grouped_mm.register_autograd(_differentiate, setup_context=_record)
_outer_sums.register_fake(lambda left, right, ends: left.new_empty(ends.shape[0], left.shape[1], right.shape[1]))

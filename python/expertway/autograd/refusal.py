"""Calls that cannot be differentiated run as usual, and fail only if a backward pass reaches their results."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from expertway._native import InvalidArgumentError
from expertway.autograd.arguments import any_requires_grad
from expertway.autograd.backward import ROW_TYPES
from expertway.batch import Batch
from expertway.options import CombineOptions, DispatchOptions, word


def require_refusable(x: Tensor, options: DispatchOptions) -> None:
    """NVFP4 rows are integers, which cannot be in a graph, so no backward pass would reach them."""
    if any_requires_grad(x) and word(options.get("quantize")) == "nvfp4":
        raise InvalidArgumentError(_explain("a dispatch with quantize='nvfp4'"))


def dispatch_obstacle(x: Tensor, options: DispatchOptions) -> str | None:
    """What keeps a dispatch that needs gradients from having them."""
    for name in ("out", "out_scales"):
        if options.get(name) is not None:
            return _written_to(f"a dispatch with {name}=")
    if any_requires_grad(options.get("scales")):
        return "a dispatch with scales= that require grad"
    if not any_requires_grad(x):
        return None
    if word(options.get("quantize")) != "none":
        return f"a dispatch with quantize={options['quantize']!r}"
    return None if x.dtype in ROW_TYPES else f"a dispatch of {x.dtype} rows"


def combine_obstacle(options: CombineOptions) -> str | None:
    if options.get("out") is not None:
        return _written_to("a combine with out=")
    return _written_to("a combine with values= that require grad") if any_requires_grad(options.get("values")) else None


def _written_to(obstacle: str) -> str:
    """The caller may go on with its own tensor, which is outside the graph, so no error could reach it later."""
    warnings.warn(_explain(obstacle), stacklevel=5)
    return obstacle


def _explain(obstacle: str) -> str:
    return f"{obstacle} cannot be differentiated; change the call, detach its inputs, or make it under torch.no_grad()"


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, obstacle: str, results: Sequence[Tensor | None], *inputs: object) -> Any:
        ctx.obstacle = obstacle
        ctx.set_materialize_grads(False)
        # Aliases, so that no buffer of the caller's stays in the graph.
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InvalidArgumentError(_explain(ctx.obstacle))


def refuse_batch(obstacle: str, inputs: Sequence[object], batch: Batch) -> Batch:
    x, scales, weights = _Refuse.apply(obstacle, (batch.x, batch.scales, batch.weights), *inputs)
    return batch._replace(x=x, scales=scales, weights=weights)


def refuse_rows(obstacle: str, inputs: Sequence[object], rows: Tensor) -> Tensor:
    refused: Tensor = _Refuse.apply(obstacle, (rows,), *inputs)[0]
    return refused

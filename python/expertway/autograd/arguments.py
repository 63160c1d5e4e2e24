"""Reads from a call's arguments what eager and compiled calls both need to know."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from expertway._native import InvalidArgumentError, Routing
from expertway.autograd.handles import TracedRouting
from expertway.batch import Batch
from expertway.options import CombineOptions


def any_requires_grad(*arguments: object) -> bool:
    """Arguments of the wrong type pass, so that the C++ library can name them."""
    for argument in arguments:  # noqa: SIM110  A generator would cost more than the loop.
        if argument is not None and getattr(argument, "requires_grad", False):
            return True
    return False


def routing_and_weights(batch: Batch | Routing, options: CombineOptions) -> tuple[Any, Tensor | None]:
    if isinstance(batch, Batch):
        return batch.routing, batch.weights
    # A routing holds no weights, so a sum that would have used its batch's must not go ahead without them.
    undecided = options.get("weighted") is None and options.get("topk_weights") is None
    if undecided and isinstance(batch, (Routing, TracedRouting)) and batch.weighted:
        raise InvalidArgumentError(
            "the dispatch had topk_weights, which its routing does not keep; "
            "pass the batch, or give topk_weights, or say weighted=False"
        )
    return batch, None


def applied_weights(layout: str, row_weights: Tensor | None, late: Tensor | None, weighted: object) -> Tensor | None:
    """The weights that a combine with these arguments multiplies by, if it accepts them."""
    if late is not None:
        return late
    return row_weights if layout != "compact" and (weighted is None or weighted) else None


def biases(options: Mapping[str, object]) -> tuple[Any, ...]:
    bias = options.get("bias")
    if bias is None:
        return ()
    return tuple(bias) if isinstance(bias, (tuple, list)) else (bias,)


def anchors(batch: Batch | Routing) -> tuple[Tensor | None, Tensor | None]:
    """Inputs of a combine that get no gradient from it, but put its dispatch behind it in the graph.

    A rank whose experts had nothing to do may return rows that do not depend on the batch. Its peers still need it in
    both backward calls.
    """
    return (batch.x, batch.weights) if isinstance(batch, Batch) else (None, None)

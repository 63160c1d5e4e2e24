"""Dispatch, combine and their backward passes as torch.library operators.

An operator cannot return None, so an absent result is an empty tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from expertway.autograd.arguments import any_requires_grad, applied_weights
from expertway.autograd.eager import last_call, run_combine, run_dispatch
from expertway.autograd.handles import blank_ticket, call_of, exchange_of, new_ticket, take_batch

DISPATCH_OPTIONS = (
    "layout",
    "alignment",
    "exact",
    "experts",
    "max_tokens",
    "capacity",
    "zero",
    "foreign_weights",
    "sms",
    "expert_map",
)


def _collective(name: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        # A graph's replay would skip the Python that makes the tickets.
        tags = (torch.Tag.cudagraph_unsafe,)
        operator = torch.library.custom_op(f"expertway::{name}", function, mutates_args=(), schema=schema, tags=tags)
        # Ranks may compile different graphs, yet none may drop, merge or reorder a call.
        operator.register_effect(EffectType.ORDERED)
        return operator

    return define


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor


# A dispatch is two operators, because Inductor cannot take a size that depends on data from one that is ordered.
@_collective(
    "dispatch",
    "(Tensor x, Tensor? topk_ids, Tensor? replayed, Tensor? weights, int key, str? layout, SymInt? alignment,"
    " bool? exact, SymInt? experts, SymInt? max_tokens, SymInt? capacity, str? zero, bool? foreign_weights,"
    " SymInt? sms, Tensor? expert_map) -> Tensor",
)
def dispatch(
    x: Tensor, topk_ids: Tensor | None, replayed: Tensor | None, weights: Tensor | None, key: int, *settings: Any
) -> Tensor:
    """Returns the call's ticket, which holds the batch until it is claimed."""
    exchange, options = exchange_of(key), dict(zip(DISPATCH_OPTIONS, settings, strict=True))
    batch = run_dispatch(exchange, x, topk_ids if replayed is None else call_of(replayed).routing, weights, options)
    return new_ticket(last_call(exchange, batch.routing, options), batch)


@_collective(
    "claim_batch",
    "(Tensor x, Tensor? weights, Tensor ticket, str layout, SymInt local_experts, SymInt rows, SymInt topk,"
    " ScalarType id_type) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def claim_batch(x: Tensor, weights: Tensor | None, ticket: Tensor, *shapes: Any) -> tuple[Tensor, ...]:
    """Returns the rows, weights, ids, counts, offsets and ends. The dispatch's gradients pass through this operator."""
    batch = take_batch(ticket)
    # These share the routing's memory, whereas a graph may overwrite what an operator returns.
    tables = (batch.counts.clone(), batch.offsets.clone(), batch.routing.ends.clone())
    return batch.x, _or_empty(batch.weights, x), _or_empty(batch.ids, x), *tables


def _batch_shapes(
    x: Tensor,
    weights: Tensor | None,
    ticket: Tensor,
    layout: str,
    local_experts: int,
    rows: int,
    topk: int,
    id_type: torch.dtype,
) -> tuple[Tensor, ...]:
    places = (local_experts, rows) if layout == "slabs" else (rows,)
    choices = (rows, topk) if layout == "compact" else places
    return (
        x.new_empty(*places, x.shape[1]),
        x.new_empty(0) if weights is None else x.new_empty(choices, dtype=torch.float32),
        x.new_empty(choices, dtype=id_type) if layout == "compact" else x.new_empty(0),
        *(x.new_empty(local_experts + extra, dtype=torch.int32) for extra in (0, 1, 0)),
    )


@_collective(
    "dispatch_backward",
    "(Tensor ticket, Tensor? rows, Tensor? weights, SymInt tokens, SymInt topk) -> (Tensor, Tensor)",
)
def dispatch_backward(
    ticket: Tensor, rows: Tensor | None, weights: Tensor | None, tokens: int, topk: int
) -> tuple[Tensor, Tensor]:
    to_x, to_weights = call_of(ticket).dispatch_gradients(rows, weights)
    return _or_empty(to_x, ticket), _or_empty(to_weights, ticket)


def _dispatch_backward_shapes(
    ticket: Tensor, rows: Tensor | None, weights: Tensor | None, tokens: int, topk: int
) -> tuple[Tensor, Tensor]:
    return (
        ticket.new_empty(0) if rows is None else rows.new_empty(tokens, rows.shape[-1]),
        ticket.new_empty(0) if weights is None else weights.new_empty(tokens, topk),
    )


def _record_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights, ticket, *_ = inputs
    ctx.wanted = (x.requires_grad, any_requires_grad(weights))
    ctx.choices = (x.shape[0], 0 if weights is None else weights.shape[1])
    ctx.mark_non_differentiable(*(output[nth] for nth in (0, 1) if not ctx.wanted[nth]), *output[2:])
    ctx.save_for_backward(ticket)


def _differentiate_dispatch(ctx: Any, rows: Tensor, weights: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
    given = _only(ctx.wanted, (rows, weights))
    to_x, to_weights = _only(ctx.wanted, dispatch_backward(*ctx.saved_tensors, *given, *ctx.choices))
    return to_x, to_weights, *[None] * (len(ctx.needs_input_grad) - 2)


def _only(wanted: tuple[bool, ...], tensors: tuple[Tensor, ...]) -> list[Tensor | None]:
    return [tensor if keep else None for keep, tensor in zip(wanted, tensors, strict=True)]


@_collective(
    "combine",
    "(Tensor y, Tensor? row_weights, Tensor? topk_weights, Tensor? bias, Tensor? second_bias, Tensor? anchor,"
    " Tensor ticket, int key, str layout, SymInt tokens, bool? weighted, str? sum, SymInt? sms) -> (Tensor, Tensor)",
)
def combine(
    y: Tensor,
    row_weights: Tensor | None,
    topk_weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    anchor: Tensor | None,
    ticket: Tensor,
    key: int,
    layout: str,
    tokens: int,
    weighted: bool | None,
    order: str | None,
    sms: int | None,
) -> tuple[Tensor, Tensor]:
    """Returns the sums and this call's own ticket."""
    exchange, routing = exchange_of(key), call_of(ticket).routing
    options = {
        "topk_weights": topk_weights,
        "bias": (bias, second_bias),
        "weighted": weighted,
        "sum": order,
        "sms": sms,
    }
    out = run_combine(exchange, y, routing, row_weights, options)
    return out, new_ticket(last_call(exchange, routing, options))


def _combine_shapes(y: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, tokens, _weighted, _order, _sms = others
    return y.new_empty(tokens, y.shape[-1]), blank_ticket()


@_collective(
    "combine_backward",
    "(Tensor gradient, Tensor ticket, Tensor? y, Tensor? weights, bool late, SymInt[] shape) -> (Tensor, Tensor)",
)
def combine_backward(
    gradient: Tensor, ticket: Tensor, y: Tensor | None, weights: Tensor | None, late: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    to_y, to_weights = call_of(ticket).combine_gradients(gradient, y, weights, late)
    return to_y, _or_empty(to_weights, gradient)


def _combine_backward_shapes(
    gradient: Tensor, ticket: Tensor, y: Tensor | None, weights: Any, late: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    to_weights = gradient.new_empty(0) if y is None else gradient.new_empty(weights.shape, dtype=torch.float32)
    return gradient.new_empty(shape), to_weights


def _record_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    y, row_weights, late, *_, layout, _tokens, weighted, _order, _sms = inputs
    weights = applied_weights(layout, row_weights, late, weighted)
    ctx.late, ctx.shape = late is not None, y.shape
    ctx.save_for_backward(output[1], y if any_requires_grad(weights) else None, weights)


def _differentiate_combine(ctx: Any, gradient: Tensor, _ticket: Tensor) -> tuple[Tensor | None, ...]:
    ticket, y, weights = ctx.saved_tensors
    to_y, to_weights = combine_backward(gradient, ticket, y, weights, ctx.late, ctx.shape)
    needed = ctx.needs_input_grad
    wanted = (needed[0], y is not None and not ctx.late, y is not None and ctx.late, needed[3], needed[4])
    return *_only(wanted, (to_y, to_weights, to_weights, gradient, gradient)), *[None] * (len(needed) - len(wanted))


dispatch.register_fake(lambda *arguments: blank_ticket())
claim_batch.register_fake(_batch_shapes)
claim_batch.register_autograd(_differentiate_dispatch, setup_context=_record_dispatch)
dispatch_backward.register_fake(_dispatch_backward_shapes)
combine.register_fake(_combine_shapes)
combine.register_autograd(_differentiate_combine, setup_context=_record_combine)
combine_backward.register_fake(_combine_backward_shapes)

"""Makes an exchange's calls outside torch.compile, and records those that need gradients."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import once_differentiable

from expertway._native import PendingBatch, PendingTensor, Routing
from expertway.autograd.arguments import anchors, any_requires_grad, applied_weights, biases, routing_and_weights
from expertway.autograd.backward import Call
from expertway.autograd.handles import TracedRouting, call_of
from expertway.autograd.refusal import combine_obstacle, dispatch_obstacle, refuse_batch, refuse_rows, require_refusable
from expertway.batch import Batch
from expertway.options import CombineOptions, DispatchOptions

if TYPE_CHECKING:
    from expertway.exchange import Exchange


def dispatch(exchange: "Exchange", x: Tensor, route: Any, weights: Tensor | None, options: DispatchOptions) -> Batch:
    if not (is_grad_enabled() and exchange.autograd and any_requires_grad(x, weights, options.get("scales"))):
        return run_dispatch(exchange, x, route, weights, options)
    require_refusable(x, options)
    if obstacle := dispatch_obstacle(x, options):
        batch = run_dispatch(exchange, x, route, weights, options)
        return refuse_batch(obstacle, (x, weights, options.get("scales")), batch)
    batch = run_dispatch(exchange, x, route, weights, with_zeros(options))
    rows, row_weights = _Dispatch.apply(last_call(exchange, batch.routing, options), batch, x, weights)
    return batch._replace(
        x=batch.x if rows is None else rows, weights=batch.weights if row_weights is None else row_weights
    )


def combine(exchange: "Exchange", y: Tensor, batch: Batch | Routing, options: CombineOptions) -> Tensor:
    routing, row_weights = routing_and_weights(batch, options)
    out = run_combine(exchange, y, routing, row_weights, options)
    if not (is_grad_enabled() and exchange.autograd and _combine_needs_gradients(y, batch, options)):
        return out
    if obstacle := combine_obstacle(options):
        return refuse_rows(obstacle, _combine_inputs(y, batch, options), out)
    late = options.get("topk_weights")
    weights = applied_weights(routing.layout, row_weights, late, options.get("weighted"))
    call = last_call(exchange, routing, options)
    recorded: Tensor = _Combine.apply(call, [out], late is not None, y, weights, *anchors(batch), *biases(options))
    return recorded


def send_dispatch(
    exchange: "Exchange", x: Tensor, route: Any, weights: Tensor | None, options: DispatchOptions
) -> tuple[PendingBatch, Callable[[Any], Batch]]:
    inputs = (x, weights, options.get("scales"))
    if needs_gradients := is_grad_enabled() and exchange.autograd and any_requires_grad(*inputs):
        require_refusable(x, options)
    pending = exchange._native.send_dispatch(x, _native_route(route), weights, options)
    exchange._calls += 1
    if needs_gradients:
        obstacle = dispatch_obstacle(x, options) or "send_dispatch"
        return pending, lambda fields: refuse_batch(obstacle, inputs, Batch._make(fields))
    return pending, Batch._make


def send_combine(
    exchange: "Exchange", y: Tensor, batch: Batch | Routing, options: CombineOptions
) -> tuple[PendingTensor, Callable[[Tensor], Tensor]]:
    routing, row_weights = routing_and_weights(batch, options)
    pending = exchange._native.send_combine(y, _native_route(routing), row_weights, options)
    exchange._calls += 1
    if is_grad_enabled() and exchange.autograd and any_requires_grad(*(inputs := _combine_inputs(y, batch, options))):
        obstacle = combine_obstacle(options) or "send_combine"
        return pending, lambda out: refuse_rows(obstacle, inputs, out)
    return pending, lambda out: out


def run_dispatch(exchange: "Exchange", x: Tensor, route: Any, weights: Tensor | None, options: Any) -> Batch:
    fields = exchange._native.dispatch(x, _native_route(route), weights, options)
    exchange._calls += 1
    return tuple.__new__(Batch, fields)  # Quicker than `_make`.


def run_combine(exchange: "Exchange", y: Tensor, routing: Any, row_weights: Tensor | None, options: Any) -> Tensor:
    out = exchange._native.combine(y, _native_route(routing), row_weights, options)
    exchange._calls += 1
    return out


def last_call(exchange: "Exchange", routing: Any, options: Any) -> Call:
    foreign_weights = bool(options.get("foreign_weights"))
    return Call(exchange, _native_route(routing), exchange._calls, options.get("sms"), foreign_weights)


def with_zeros(options: DispatchOptions) -> DispatchOptions:
    """A NaN in an empty row would reach the experts' gradients, even though the row's own gradient is zero."""
    return {**options, "zero": options.get("zero") or "unused"}


def _native_route(route: Any) -> Any:
    return call_of(route.ticket).routing if type(route) is TracedRouting else route


def _combine_needs_gradients(y: Tensor, batch: Batch | Routing, options: CombineOptions) -> bool:
    if not options and type(batch) is Batch:  # Spares the usual call the gathering of its inputs.
        return any_requires_grad(y, batch.x, batch.weights)
    return any_requires_grad(*_combine_inputs(y, batch, options))


def _combine_inputs(y: Tensor, batch: Batch | Routing, options: CombineOptions) -> tuple[object, ...]:
    return y, *anchors(batch), options.get("topk_weights"), options.get("values"), *biases(options)


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    """Saves at least one tensor, which backward must ask for before it calls the exchange.

    A checkpoint recomputes when a saved tensor is first asked for, and only up to the last that was saved. This way
    every rank repeats the same calls at the same point, whatever its own experts saved.
    """
    ctx.save_for_backward(*tensors, torch.empty(0))


class _Dispatch(torch.autograd.Function):
    """Like `_Combine`, it takes the results of a call that has been made, and puts them into the graph."""

    @staticmethod
    def forward(ctx: Any, call: Call, batch: Batch, x: Tensor, weights: Tensor | None) -> Any:
        ctx.call = call
        _save(ctx)
        return batch.x if x.requires_grad else None, batch.weights if any_requires_grad(weights) else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor | None, weights: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        return None, None, *ctx.call.dispatch_gradients(rows, weights)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, out: list[Tensor], late: bool, y: Tensor, weights: Tensor | None, *others: Tensor | None
    ) -> Tensor:
        """`others` are the two anchors, then the biases. `out` is in a list so that it does not count as an input."""
        ctx.call, ctx.late = call, late
        _save(ctx, y if any_requires_grad(weights) else None, weights)
        return out[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        y, weights, _ = ctx.saved_tensors
        to_biases = [gradient if needed else None for needed in ctx.needs_input_grad[7:]]
        return None, None, None, *ctx.call.combine_gradients(gradient, y, weights, ctx.late), None, None, *to_biases

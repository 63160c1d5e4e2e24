"""An exchange's calls as torch.compile traces them. One that the operators cannot express breaks the graph."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from expertway.autograd import eager, operators
from expertway.autograd.arguments import anchors, any_requires_grad, biases, routing_and_weights
from expertway.autograd.backward import ROW_TYPES
from expertway.autograd.handles import TracedRouting
from expertway.batch import Batch
from expertway.options import CombineOptions, DispatchOptions

if TYPE_CHECKING:
    from expertway.exchange import Exchange

_COMBINE_OPTIONS = ("weighted", "topk_weights", "sum", "bias", "sms")
_untraced = torch.compiler.disable(  # type: ignore[no-untyped-call]
    reason="Expertway compiles only whole calls with valid arguments, on a batch that a compiled dispatch made, and "
    "without quantize, scales, expert_load, signals, values or out"
)
_eager_dispatch = _untraced(eager.dispatch)
_eager_combine = _untraced(eager.combine)
send_dispatch = _untraced(eager.send_dispatch)
send_combine = _untraced(eager.send_combine)


def dispatch(exchange: "Exchange", x: Tensor, route: Any, weights: Tensor | None, options: DispatchOptions) -> Batch:
    if not (exchange.autograd and _can_trace_dispatch(exchange, x, route, options)):
        untraced: Batch = _eager_dispatch(exchange, x, route, weights, options)
        return untraced
    if torch.is_grad_enabled() and any_requires_grad(x, weights):
        options = eager.with_zeros(options)
    replays = isinstance(route, TracedRouting)
    if replays:
        where = (None, route.ticket)
        layout, local_experts, rows, topk, id_type = (
            route.layout,
            route.local_experts,
            route.rows,
            route.topk,
            route.id_type,
        )
    else:
        where = (route, None)
        layout, topk, id_type = options.get("layout") or "grouped", route.shape[1], route.dtype
        local_experts = (_experts(exchange, options) + exchange.size - 1 - exchange.rank) // exchange.size
        rows = _static_rows(exchange, layout, local_experts, topk, options)
    settings = [options.get(name) for name in operators.DISPATCH_OPTIONS]
    ticket = operators.dispatch(
        x.detach(), *where, None if weights is None else weights.detach(), exchange._key, *settings
    )
    if rows is None:
        rows = ticket.item()
        torch._check(rows >= 0)
    claimed = operators.claim_batch(x, weights, ticket, layout, local_experts, rows, topk, id_type)
    received, row_weights, ids, counts, offsets, ends = claimed
    compact = layout == "compact"
    if not replays:
        weighted = weights is not None and not compact
        route = TracedRouting(
            ticket, counts, offsets, ends, layout, local_experts, x.shape[0], topk, id_type, rows, weighted
        )
    return Batch(received, None, None if weights is None else row_weights, ids if compact else None, route)


def combine(exchange: "Exchange", y: Tensor, batch: Batch, options: CombineOptions) -> Tensor:
    routing, row_weights = routing_and_weights(batch, options)
    terms = biases(options)
    if not (isinstance(routing, TracedRouting) and len(terms) <= 2 and _only_has(options, _COMBINE_OPTIONS)):
        untraced: Tensor = _eager_combine(exchange, y, batch, options)
        return untraced
    # The other anchor is `row_weights`. An input lives until its operator has run, so inference goes without.
    anchor = anchors(batch)[0]
    out: Tensor = operators.combine(
        y,
        row_weights,
        options.get("topk_weights"),
        *(*terms, None, None)[:2],
        anchor if any_requires_grad(anchor) else None,
        routing.ticket,
        exchange._key,
        routing.layout,
        routing.tokens,
        options.get("weighted"),
        options.get("sum"),
        options.get("sms"),
    )[0]
    return out


def _only_has(options: Mapping[str, object], names: tuple[str, ...]) -> bool:
    return all(name in names or value is None for name, value in options.items())


def _can_trace_dispatch(exchange: "Exchange", x: Tensor, route: Any, options: DispatchOptions) -> bool:
    if not (isinstance(x, Tensor) and x.dim() == 2 and _only_has(options, operators.DISPATCH_OPTIONS)):
        return False
    if x.requires_grad and x.dtype not in ROW_TYPES:
        return False
    if (expert_map := options.get("expert_map")) is not None and not isinstance(expert_map, Tensor):
        return False
    if isinstance(route, TracedRouting):
        return True
    known_layout = options.get("layout") in (None, "grouped", "slabs", "compact")
    return isinstance(route, Tensor) and route.dim() == 2 and known_layout and bool(_experts(exchange, options))


def _experts(exchange: "Exchange", options: DispatchOptions) -> int:
    return options.get("experts") or exchange.experts or 0


def _static_rows(
    exchange: "Exchange", layout: str, local_experts: int, topk: int, options: DispatchOptions
) -> int | None:
    """What the C++ library will choose, which a graph must know beforehand. None if sizes are exact."""
    max_tokens = options.get("max_tokens") or exchange.max_tokens or 0
    capacity, exact = options.get("capacity"), options.get("exact")
    if exact or (exact is None and not max_tokens and not capacity):
        return None
    if capacity:
        return capacity
    alignment = 1 if layout == "compact" else options.get("alignment") or 1
    rows = exchange.size * max_tokens
    if layout == "grouped":
        rows = rows * topk + (alignment - 1) * local_experts
    return (rows + alignment - 1) // alignment * alignment

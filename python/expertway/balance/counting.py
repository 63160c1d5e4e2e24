"""From each rank's counters to the loads of the logical experts."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from expertway._native import InvalidArgumentError
from expertway.balance.planning import Plan
from expertway.exchange import Exchange
from expertway.routing import routes

_ROW_BYTES = 1024  # Fits the smallest window.


def global_loads(exchange: Exchange, expert_load: Tensor, plan: Plan | None = None) -> Tensor:
    """Collective, and waits for the device. int64 [experts] on the CPU, or [layers, experts]. Masked ranks add nothing.

    Args:
        exchange: Carries the counts, in one dispatch.
        expert_load: [local experts] or [layers, local experts]: what dispatches have counted in this rank's slots.
        plan: What the slots held meanwhile. None if every expert has one slot, its own.
    """
    slots = exchange.experts if plan is None else plan.held.shape[-1]
    if not slots:
        raise InvalidArgumentError("the number of experts is not known; give `experts` to the exchange, or a plan")
    if plan is not None and len(plan.nodes) != exchange.size:
        raise InvalidArgumentError(f"the plan is for {len(plan.nodes)} ranks, but the exchange has {exchange.size}")
    if not isinstance(expert_load, Tensor) or expert_load.dtype not in (torch.int32, torch.int64):
        kind = getattr(expert_load, "dtype", type(expert_load))
        raise InvalidArgumentError(f"expert_load is of {kind}; expected a tensor of int32 or int64")
    # A plan of one layer may serve them all.
    layers = plan.held.shape[:-1] if plan is not None and plan.held.dim() > 1 else expert_load.shape[:-1]
    if list(expert_load.shape) != (expected := [*layers, len(exchange.local_experts(experts=slots))]):
        raise InvalidArgumentError(f"expert_load has shape {list(expert_load.shape)}; expected {expected}")

    by_slot = torch.cat(loads_of_ranks(exchange, expert_load, slots), -1)
    return by_slot if plan is None else by_expert(by_slot, plan.held, plan.experts)


def loads_of_ranks(exchange: Exchange, expert_load: Tensor, slots: int) -> list[Tensor]:
    """Collective. Every rank's `expert_load`, as int64 on the CPU."""
    owned = [len(exchange.local_experts(rank, slots)) for rank in range(exchange.size)]
    everyones = _all_gather(exchange, pad(expert_load.long(), (0, owned[0] - owned[exchange.rank])))
    return [counts[..., :count] for counts, count in zip(everyones, owned, strict=True)]


def by_expert(by_slot: Tensor, held: Tensor, experts: int) -> Tensor:
    # Empty slots go to a spare column.
    sums = by_slot.new_zeros(*by_slot.shape[:-1], experts + 1)
    return sums.scatter_add_(-1, (held + 1).expand_as(by_slot), by_slot)[..., 1:].contiguous()


def _all_gather(exchange: Exchange, mine: Tensor) -> Tensor:
    """Through the exchange, which needs no process group and outlives failed ranks. Its `hidden` and `topk` hold."""
    data = mine.to(exchange.device).reshape(-1).view(torch.uint8)
    width, ranks = exchange.hidden or _ROW_BYTES, exchange.size
    rows = pad(data, (0, -len(data) % width)).view(-1, width)
    ids = torch.full((ranks * len(rows), exchange.topk or 1), -1, device=exchange.device)
    ids[:, 0] = torch.arange(ranks, device=exchange.device).repeat_interleave(len(rows))
    batch = exchange.dispatch(rows.repeat(ranks, 1), ids, experts=ranks, exact=True)
    exchange.synchronize()

    source, token, row = routes(batch)
    gathered = rows.new_zeros(ranks, *rows.shape)
    gathered[source, token % len(rows)] = batch.x[row[:, 0]]
    return gathered.flatten(1)[:, : len(data)].cpu().reshape(-1).view(mine.dtype).view(ranks, *mine.shape)

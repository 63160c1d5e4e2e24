"""Gives a running model's busy experts replicas on other ranks. Its parameters stay where they are."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from expertway import balance
from expertway._native import InvalidArgumentError
from expertway.balance.counting import by_expert, loads_of_ranks
from expertway.exchange import Exchange
from expertway.group import as_group
from expertway.nn.experts import Experts
from expertway.nn.sharding import layers_of, require_same_ranks
from expertway.nn.slot_storage import SlotStorage
from expertway.nn.slots import SpareSlots
from expertway.transfers import Replicas


class Imbalance(NamedTuple):
    """The busiest rank's rows over the mean: float64 [layers], and 1 for a layer without any."""

    counted: Tensor
    """Since the last `rebalance`."""
    planned: Tensor
    """What the same tokens would give from now on."""


def add_spare_slots(
    model: nn.Module, slots: int, group: Any = None, *, sms: int | None = None, timeout: float = 60.0
) -> Replicas:
    """Collective. Gives each layer room for `slots` replicas on each rank, and makes it count its loads.

    Args:
        model: On its final device, and of its final types.
        group: The one that the exchange was made with.
        sms: For the `Replicas` that all the layers share, which is returned so that it can be closed.
        timeout: Likewise.
    """
    layers = layers_of(model)
    if not isinstance(slots, int) or slots < 1:
        raise InvalidArgumentError(f"slots is {slots!r}; expected an integer of 1 or more")
    if any(layer.spare is not None for layer in layers):
        raise InvalidArgumentError("the model has spare slots already")
    if any(layer.exchange.carry_on for layer in layers):
        raise InvalidArgumentError("the exchange has carry_on=True, but replicas cannot be copied without every rank")
    require_same_ranks(layers, *as_group(group)[:2])
    with torch.inference_mode(False):
        options: Any = {"device": layers[0].exchange.device, "sms": sms, "timeout": timeout}
        storage = SlotStorage([layer.matrices for layer in layers], slots, group, **options)
        for layer, weights in zip(layers, storage.weights, strict=True):
            empty = balance.plan_replicas([1] * layer.experts, slots, layer.exchange.nodes, tolerance=math.inf)
            layer.spare = SpareSlots(storage, weights, empty)
    return storage.replicas


def rebalance(model: nn.Module, *, tolerance: float = 0.02, prefer_local: bool = True) -> Imbalance:
    """Collective, and waits for the device. Fills the spare slots to suit the loads since the last call.

    A layer that has had no tokens since then keeps its replicas.

    Args:
        tolerance: As for `balance.plan_replicas`.
        prefer_local: As for `balance.Plan.map_for`.
    """
    layers = _layers_with_slots(model)
    if not layers:
        raise InvalidArgumentError("the model has no spare slots; call expertway.nn.add_spare_slots first")
    alike: dict[tuple[Exchange, int, int], dict[Experts, SpareSlots]] = defaultdict(dict)
    for layer, spare in layers.items():
        alike[layer.exchange, layer.experts, spare.count][layer] = spare
    results: dict[Experts, Tensor] = {}
    for kind, members in alike.items():
        results.update(zip(members, _rebalance_alike(*kind, members, tolerance, prefer_local), strict=True))
    return Imbalance(*torch.stack([results[layer] for layer in layers], 1))


def _rebalance_alike(
    exchange: Exchange, experts: int, count: int, layers: dict[Experts, SpareSlots], tolerance: float, local: bool
) -> Tensor:
    """One dispatch and one plan serve them all. Returns [layers, 2]: the fields of `Imbalance`."""
    held = torch.stack([spare.held for spare in layers.values()])
    by_rank = loads_of_ranks(exchange, torch.stack([spare.loads for spare in layers.values()]), held.shape[1])
    loads = by_expert(torch.cat(by_rank, 1), held, experts)
    plan = balance.plan_replicas(loads, count, exchange.nodes, tolerance=tolerance)
    maps = plan.map_for(exchange.rank, prefer_local=local)
    mappings = torch.stack([plan.held_by(rank)[:, -count:] for rank in range(exchange.size)], 1)
    for nth, (layer, spare) in enumerate(layers.items()):
        spare.end_period()
        if loads[nth].any():
            spare.reassign(plan.held[nth], mappings[nth], maps[nth], layer.matrices)
    rows = torch.stack([each.sum(1) for each in by_rank], 1).double()
    return torch.stack([rows.amax(1) / rows.mean(1), plan.imbalance], 1).where(loads.any(1, keepdim=True), 1)


@contextmanager
def fixed_weights(model: nn.Module) -> Iterator[None]:
    """Collective. A promise that the experts' weights do not change within it, so replicas need only one copy."""
    layers = _layers_with_slots(model)
    promised = {matrices for layer in layers for matrices in layer.matrices}

    # The layers notice most changes themselves, but a fused optimizer leaves no trace.
    def refuse_step(optimizer: Optimizer, *_: Any) -> None:
        stepped = (each for part in optimizer.param_groups for each in part["params"] if each.grad is not None)
        if not promised.isdisjoint(stepped):
            raise InvalidArgumentError("an optimizer would change the experts' weights within fixed_weights")

    with ExitStack() as releases:
        releases.enter_context(register_optimizer_step_pre_hook(refuse_step))
        for layer, spare in layers.items():
            if not spare.fixed:
                spare.fix(layer.matrices)
                releases.callback(spare.release)
        yield


def _layers_with_slots(model: nn.Module) -> dict[Experts, SpareSlots]:
    return {layer: layer.spare for layer in layers_of(model) if layer.spare is not None}

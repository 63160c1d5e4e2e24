"""Puts a sharded model's parameters together again."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from expertway.nn.experts import Experts
from expertway.nn.sharding import exchange_over, expert_parameters


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def full_state_dict(model: nn.Module, group: dist.ProcessGroup | None = None) -> dict[str, Tensor] | None:
    """Collective. On the group's rank 0, the state of the unsharded model, with its experts on the CPU. Else None.

    `load_state_dict` accepts it on any number of ranks.
    """
    exchange, experts = exchange_over(model, group), expert_parameters(model)
    state = unwrapped(model).state_dict()
    for name, value in unwrapped(model).state_dict(keep_vars=True).items():
        if isinstance(value, nn.Parameter) and value in experts:
            state[name] = _gather(value.detach(), experts[value], group)
    return state if exchange.rank == 0 else None


def _gather(mine: Tensor, layer: Experts, group: dist.ProcessGroup | None) -> Tensor:
    """One share at a time, to spare the device's memory. Unlike sends, broadcasts take GPU tensors on any backend."""
    exchange = layer.exchange
    whole = torch.empty(layer.experts if exchange.rank == 0 else 0, *mine.shape[1:], dtype=mine.dtype, device="cpu")
    for owner in range(exchange.size):
        held = exchange.local_experts(owner, layer.experts)
        share = mine if owner == exchange.rank else mine.new_empty(len(held), *mine.shape[1:])
        if owner > 0:
            dist.broadcast(share, group=group, group_src=owner)
        if exchange.rank == 0:
            whole[held.start : held.stop] = share
    return whole

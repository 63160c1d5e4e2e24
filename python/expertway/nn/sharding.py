"""Finds what is sharded in a model, and over which ranks."""

import torch.distributed as dist
from torch import nn

from expertway._native import InvalidArgumentError
from expertway.exchange import Exchange
from expertway.nn.experts import Experts


def layers_of(model: nn.Module) -> list[Experts]:
    layers = [module for module in model.modules() if isinstance(module, Experts)]
    if not layers:
        raise InvalidArgumentError(f"the model, a {type(model).__name__}, has no expertway.nn.Experts; shard it first")
    return layers


def expert_parameters(model: nn.Module) -> dict[nn.Parameter, Experts]:
    return {matrices: layer for layer in layers_of(model) for matrices in layer.matrices}


def exchange_over(model: nn.Module, group: dist.ProcessGroup | None) -> Exchange:
    """The first layer's exchange, once it is known that `group` numbers the ranks as every layer's does."""
    rank, size = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
    layers = layers_of(model)
    require_same_ranks(layers, rank, size)
    return layers[0].exchange


def require_same_ranks(layers: list[Experts], rank: int, size: int) -> None:
    for exchange in (layer.exchange for layer in layers):
        if (exchange.rank, exchange.size) != (rank, size):
            raise InvalidArgumentError(
                f"this is rank {rank} of {size} in the group, but rank {exchange.rank} of {exchange.size} in the "
                "experts' exchange; pass the torch process group that the exchange was made with"
            )

"""Shards and saves the MoE models of Hugging Face transformers 5, which this module does not need to import."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from expertway._native import InvalidArgumentError
from expertway.exchange import Exchange
from expertway.nn.experts import Experts
from expertway.nn.sharding import exchange_over
from expertway.nn.state import full_state_dict, unwrapped

# By name, because other classes have the same parameters but add biases, clamps or another order of gate and up.
_EXPERT_CLASSES = ("DeepseekV3Experts", "MixtralExperts", "OlmoeExperts", "Qwen3MoeExperts")


def shard_experts(
    model: nn.Module, group: Any = None, *, device: torch.device | str | int | None = None, **options: Any
) -> Exchange:
    """Collective. Leaves each rank with its share of the model's routed experts, and all of the rest.

    Args:
        model: The same on every rank. It is changed in place, and its parameters keep their names.
        group: As for `Exchange`.
        device: Where the model is moved once it has shrunk. By default it stays where it is.
        options: For the `Exchange` that all the layers share, which is returned.
    """
    if any(isinstance(module, Experts) for module in model.modules()):
        raise InvalidArgumentError("the model has been sharded already")
    names = [name for name, module in model.named_modules() if type(module).__name__ in _EXPERT_CLASSES]
    if not names:
        raise InvalidArgumentError(
            f"the model, a {type(model).__name__}, has no experts that can be sharded; expected an unquantised "
            f"transformers 5 model with one of {', '.join(_EXPERT_CLASSES)}"
        )
    if device is None:
        device = model.get_parameter(f"{names[0]}.down_proj").device
    exchange = Exchange(group, device=device, **options)
    for name in names:
        model.set_submodule(name, _share_of(model.get_submodule(name), exchange))
    model.to(exchange.device)
    return exchange


def _share_of(whole: Any, exchange: Exchange) -> Experts:
    experts, hidden, width = whole.down_proj.shape
    topk = whole.config.num_experts_per_tok
    layer = Experts(
        exchange, experts=experts, topk=topk, hidden=hidden, width=width, activation=whole.act_fn, device="meta"
    )
    for name, matrices in whole.named_parameters(recurse=False):
        layer.register_parameter(name, nn.Parameter(layer.share_of(matrices), matrices.requires_grad))
    return layer.train(whole.training)


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], group: dist.ProcessGroup | None = None, **options: Any
) -> None:
    """Collective. Writes an ordinary checkpoint with all the experts. `options` go to the model's `save_pretrained`."""
    exchange = exchange_over(model, group)
    if group is not None and (first := dist.get_global_rank(group, 0)) != 0:
        raise InvalidArgumentError(f"the group starts with rank {first}, but transformers saves only on rank 0")
    if os.path.isfile(folder):
        raise InvalidArgumentError(f"folder is {os.fspath(folder)!r}, which is a file")
    state = full_state_dict(model, group)
    if state is not None:
        pretrained: Any = unwrapped(model)
        pretrained.save_pretrained(folder, state_dict=state, **options)
    if exchange.size > 1:
        dist.barrier(group)  # Otherwise the others' next call would time out while rank 0 writes.

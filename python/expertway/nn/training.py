"""Data-parallel training, in which the gradients are those of the mean of the ranks' losses."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from expertway._native import InvalidArgumentError
from expertway.nn.sharding import exchange_over, expert_parameters, layers_of


def data_parallel(model: nn.Module, group: dist.ProcessGroup | None = None, **options: Any) -> nn.Module:
    """Collective. Wraps the model in `DistributedDataParallel`, which is given `options`, but keeps the experts out.

    An expert's gradient already sums every rank's tokens, so it is only divided by the number of ranks.
    With one rank, or if only experts learn, nothing needs reducing and the model itself is returned.
    """
    size = exchange_over(model, group).size
    layers, experts = layers_of(model), expert_parameters(model)
    if any(layer.averages_gradients for layer in layers):
        raise InvalidArgumentError("the model has been through data_parallel already")
    wrapped = model
    if size > 1 and any(each.requires_grad and each not in experts for each in model.parameters()):
        ignored = [name for name, each in model.named_parameters(remove_duplicate=False) if each in experts]
        ignored += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)  # type: ignore[no-untyped-call]
        wrapped = DistributedDataParallel(model, process_group=group, **options)
    for layer in layers:
        layer.averages_gradients = True
    for matrices in experts:
        if size > 1 and matrices.requires_grad:
            matrices.register_hook(lambda gradient: gradient / size)  # type: ignore[no-untyped-call]
    return wrapped


def clip_grad_norm_(model: nn.Module, max_norm: float, group: dist.ProcessGroup | None = None) -> Tensor:
    """Collective. Clips by the 2-norm of the whole model's gradient, which it returns.

    torch's function would see only this rank's experts, and ranks would scale their shared parameters differently.
    """
    if not max_norm > 0:
        raise InvalidArgumentError(f"max_norm is {max_norm}; expected a positive number")
    exchange, experts = exchange_over(model, group), expert_parameters(model)
    squares = torch.zeros((), dtype=torch.float32, device=exchange.device)
    for parameter in model.parameters():
        # Every rank has the same gradient of a shared parameter, so only one counts it.
        if parameter.grad is not None and (exchange.rank == 0 or parameter in experts):
            squares += torch.linalg.vector_norm(parameter.grad, dtype=torch.float32).square()
    if exchange.size > 1:
        dist.all_reduce(squares, group=group)
    norm = squares.sqrt()
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm

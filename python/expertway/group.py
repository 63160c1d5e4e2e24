"""Where ranks run: their device, and one view of torch process groups and mpi4py communicators."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from expertway._native import InvalidArgumentError, built_with_cuda


class Group(NamedTuple):
    rank: int
    size: int
    all_gather: Callable[[bytes], list[bytes]]


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if built_with_cuda() and torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except RuntimeError as error:
        raise InvalidArgumentError(f"device is {device!r}: {error}") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise InvalidArgumentError(f"device is {device!r}; expected 'cpu' or 'cuda'")
    if not torch.cuda.is_available():
        raise InvalidArgumentError(f"device is {device!r}, but PyTorch sees no GPU")
    if torch.cuda.is_current_stream_capturing():
        raise InvalidArgumentError("an exchange cannot be created during CUDA graph capture; create it beforehand")
    return torch.device("cuda", torch.cuda.current_device()) if resolved.index is None else resolved


def ordinal(device: torch.device) -> int:
    """The library's name for a resolved device."""
    return device.index if device.type == "cuda" else -1


def gathering_on(device: torch.device) -> AbstractContextManager[object]:
    """A NCCL group gathers through the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def as_group(group: Any) -> Group:
    """None is torch's default group if there is one, and otherwise this process alone."""
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return Group(0, 1, lambda mine: [mine])
        group = dist.group.WORLD
    if hasattr(group, "Get_rank"):
        return Group(group.Get_rank(), group.Get_size(), group.allgather)
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(f"group is {group!r}; expected a torch process group or an mpi4py communicator")

    def all_gather(mine: bytes) -> list[bytes]:
        everyones = [b""] * group.size()
        with torch.inference_mode(False):  # Older gloo groups cannot write to inference tensors.
            dist.all_gather_object(everyones, mine, group)
        return everyones

    return Group(group.rank(), group.size(), all_gather)

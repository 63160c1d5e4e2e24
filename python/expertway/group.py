"""One view of torch process groups and mpi4py communicators."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from expertway._native import InvalidArgumentError


class Group(NamedTuple):
    rank: int
    size: int
    all_gather: Callable[[bytes], list[bytes]]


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

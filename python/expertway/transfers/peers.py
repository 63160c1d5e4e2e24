"""What pipelines, tables, collectives and replicas have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypedDict, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from expertway import _native
from expertway._native import InvalidArgumentError, MismatchError
from expertway.group import Group, as_group, gathering_on, ordinal, resolve_device

Native = TypeVar("Native", bound="_native._Peers")
Tensors = Tensor | Sequence[Tensor]


class PeerOptions(TypedDict, total=False):
    """As for an `Exchange`."""

    device: torch.device | str | int | None
    sms: int | None
    timeout: float


def as_batch(tensors: Tensors) -> Sequence[Tensor]:
    return (tensors,) if isinstance(tensors, Tensor) else tensors


def agree(group: Group, settle: Callable[[], str]) -> None:
    """Raises on all ranks unless `settle`, which checks what only Python knows, gives each the same words."""
    try:
        outcome = f"+{settle()}"
    except InvalidArgumentError as error:
        outcome = f"-{error}"
    outcomes = [each.decode() for each in group.all_gather(outcome.encode())]
    for rank, each in enumerate(outcomes):
        if each[0] == "-":
            raise InvalidArgumentError(f"rank {rank}: {each[1:]}")
    for rank, each in enumerate(outcomes):
        if each != outcomes[0]:
            raise MismatchError(f"ranks disagree: rank 0 has {outcomes[0][1:]}, and rank {rank} has {each[1:]}")


class Peers(Generic[Native]):
    """Creation is collective. Calls run on the current stream, in the order they were made, and outside autograd."""

    def __init__(
        self,
        create: Callable[..., Native],
        arguments: Callable[[], tuple[Any, ...]],
        group: Any,
        *,
        device: torch.device | str | int | None = None,
        sms: int | None = None,
        timeout: float = 60.0,
    ) -> None:
        self.device = resolve_device(device)
        with gathering_on(self.device):
            members = as_group(group)
            agree(members, self._describe)
            self._native = create((*members, ordinal(self.device), sms or 0, timeout), *arguments())
        self.rank, self.size, self.sms, self.nodes = self._native.resources()

    def _describe(self) -> str:
        return type(self).__name__

    def check(self) -> None:
        """Raises if a call that has already run failed. Every call begins with this."""
        self._native.check()

    def synchronize(self) -> None:
        """Waits for this rank's calls and for the current stream, then checks."""
        self._native.synchronize()

    def close(self) -> None:
        """Frees the memory once this rank's calls have run and no tensor lies in it. It waits for no peer."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

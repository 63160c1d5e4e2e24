from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from expertway import _native
from expertway._native import InvalidArgumentError
from expertway.transfers.peers import PeerOptions, Peers
from expertway.transfers.plan import Plan

Native = TypeVar("Native", bound=_native.Collectives | _native.Replicas)


class Stored(Peers[Native]):
    """Peers with a storage that their node shares: a plan's tensors, and then `spare_bytes`."""

    def __init__(
        self,
        create: Callable[..., Native],
        arguments: tuple[Any, ...],
        group: Any,
        plan: Plan | None,
        spare_bytes: int,
        **options: Unpack[PeerOptions],
    ) -> None:
        self._plan, self._spare_bytes = Plan() if plan is None else plan, spare_bytes
        super().__init__(create, lambda: (self._plan.nbytes + spare_bytes, *arguments), group, **options)
        self.planned_bytes = self._plan.nbytes
        self._plan.place(self.storage)

    def _describe(self) -> str:
        if not isinstance(self._plan, Plan):
            raise InvalidArgumentError(f"plan is {self._plan!r}; expected a Plan. A size is given as spare_bytes")
        if self._spare_bytes < 0:
            raise InvalidArgumentError(f"spare_bytes is {self._spare_bytes}; expected 0 or more")
        self._plan.require_placeable()
        return super()._describe()

    @property
    def storage(self) -> Tensor:
        """uint8 [bytes], which begins as zeros."""
        with torch.inference_mode(False):
            return self._native.storage()

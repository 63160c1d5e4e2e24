"""The memory of a model's spare slots, which other ranks reach."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from expertway.transfers import Plan, Replicas
from expertway.transfers.peers import PeerOptions


class SlotStorage:
    """Collective. `layers` has each layer's parameters, and `weights` gets `count` slots for each of those.

    Gradients leave within the layer's backward pass, so layers of one shape share the room for them.
    """

    def __init__(
        self, layers: Sequence[Sequence[Tensor]], count: int, group: Any, **options: Unpack[PeerOptions]
    ) -> None:
        plan = Plan()
        self.weights = [[plan.allocate((count, *each.shape[1:]), each.dtype) for each in layer] for layer in layers]
        kinds = dict.fromkeys((each.shape, each.dtype) for layer in self.weights for each in layer)
        self._gradients = {kind: plan.allocate(*kind) for kind in kinds}
        self.replicas = Replicas(group, plan, **options)
        self._last_stream: torch.cuda.Stream | None = None

    def add_gradients(self, spare: Sequence[Tensor], own: Sequence[Tensor], mapping: Tensor, experts: int) -> None:
        """Collective. Adds the gradients of every rank's slots to their owners' `own`."""
        if self.replicas.device.type == "cuda":
            self._wait_for_room()
        staged = [self._gradients[each.shape, each.dtype].copy_(each) for each in spare]
        self.replicas.add_gradients(staged, own, mapping, experts)

    def _wait_for_room(self) -> None:
        """The last layer may have run on another stream. No wait can cross the edge of a graph's capture."""
        current = torch.cuda.current_stream(self.replicas.device)
        last, self._last_stream = self._last_stream, current
        if last is not None and last != current and _is_capturing(last) == _is_capturing(current):
            current.wait_stream(last)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()

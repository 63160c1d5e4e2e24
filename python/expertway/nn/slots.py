"""A layer's spare slots: what they hold, and how their weights and gradients follow the owners'."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from expertway import balance
from expertway._native import InvalidArgumentError
from expertway.nn.slot_storage import SlotStorage


class SpareSlots:
    """Not a module, so that no state dict, optimizer or wrapper sees it. Methods that take weights are collective.

    `weights` lie in the storage, one tensor for each of the layer's parameters. Those are called `originals` here.
    """

    def __init__(self, storage: SlotStorage, weights: Sequence[Tensor], plan: balance.Plan) -> None:
        self.storage, self.weights, self.experts = storage, weights, plan.experts
        self.count = len(weights[0])
        rank, device = storage.replicas.rank, storage.replicas.device
        self.held = plan.held
        self.expert_map = plan.map_for(rank).to(device)
        self.mapping = torch.full((len(plan.nodes), self.count), -1, dtype=torch.int32, device=device)
        self.loads = torch.zeros(len(plan.held_by(rank)), dtype=torch.int64, device=device)
        self._period = 0
        self._fixed: list[tuple[int, int]] | None = None

    @property
    def fixed(self) -> bool:
        return self._fixed is not None

    def fix(self, originals: Sequence[Tensor]) -> None:
        """Copies now, and not again until `release`."""
        self._copy(originals)
        self._fixed = _stamps(originals)

    def release(self) -> None:
        self._fixed = None

    def reassign(self, held: Tensor, mapping: Tensor, expert_map: Tensor, originals: Sequence[Tensor]) -> None:
        """In place, for captured graphs."""
        self.held = held
        self.mapping.copy_(mapping)
        self.expert_map.copy_(expert_map)
        self.loads.zero_()
        if self.fixed:
            self._copy(originals)

    def end_period(self) -> None:
        """No backward pass may now go back to an earlier forward pass."""
        self._period += 1

    def follow(self, originals: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The weights for one forward pass: the rank's own and the slots'. Gradients of both reach the originals."""
        if self._fixed is None:
            # Version counters miss `.data`, fused optimizers and graph replays, and ranks would have to agree.
            self._copy(originals)
        elif self._fixed != _stamps(originals):
            raise InvalidArgumentError("the experts' weights have changed within fixed_weights or uneven_steps")
        own, spare = list(originals), list(self.weights)
        learning = [nth for nth, each in enumerate(own) if each.requires_grad and torch.is_grad_enabled()]
        if learning:
            linked = _Link.apply(self, [spare[nth] for nth in learning], *(own[nth] for nth in learning))
            for place, nth in enumerate(learning):
                own[nth], spare[nth] = linked[place], linked[len(learning) + place]
        return own, spare

    def guard(self, out: Tensor) -> None:
        """Makes the layer's backward pass begin by checking that the slots still hold what they hold now."""
        if out.requires_grad:
            out.register_hook(partial(self._require_period, self._period))  # type: ignore[no-untyped-call]

    def _require_period(self, period: int, _gradient: Tensor) -> None:
        if period != self._period:
            raise InvalidArgumentError("rebalance was called between a forward pass and its backward pass")

    def _copy(self, originals: Sequence[Tensor]) -> None:
        for original, slots in zip(originals, self.weights, strict=True):
            if (original.dtype, original.device) != (slots.dtype, slots.device):
                raise InvalidArgumentError(
                    f"the experts are {original.dtype} on {original.device}, but their spare slots are {slots.dtype} "
                    f"on {slots.device}; convert the model before add_spare_slots"
                )
        rows = [each.detach().contiguous() for each in originals]
        self.storage.replicas.copy_weights(self.weights, rows, self.mapping, self.experts)


def _stamps(originals: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in originals]


class _Link(torch.autograd.Function):
    """Returns the originals and then their slots, so that one backward call has the gradients of both."""

    @staticmethod
    def forward(ctx: Any, slots: SpareSlots, spare: list[Tensor], *originals: Tensor) -> tuple[Tensor, ...]:
        ctx.slots = slots
        return *originals, *(each.detach() for each in spare)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        slots, half = ctx.slots, len(gradients) // 2
        # Only the layer's products use the outputs, so nothing else refers to these, and they can be added to.
        own = [each.contiguous() for each in gradients[:half]]
        slots.storage.add_gradients(gradients[half:], own, slots.mapping, slots.experts)
        return None, None, *own

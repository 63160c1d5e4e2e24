from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from expertway import _native
from expertway.transfers.peers import PeerOptions, Tensors, as_batch
from expertway.transfers.plan import Plan
from expertway.transfers.stored import Stored


class Replicas(Stored[_native.Replicas]):
    """Keeps copies of experts in other ranks' spare slots. With `within_node`, each node is a group of its own.

    In both calls, `mapping` is int32 [ranks, slots] on the device, and the same on all ranks: the expert in each slot,
    or -1. Each of `replicas` is [slots, ...] and lies in `storage`, at the same place on all ranks. Its partner in
    `originals` is [local experts, ...], anywhere. `experts` is needed only if ranks own unequal numbers.
    """

    def __init__(
        self,
        group: Any = None,
        plan: Plan | None = None,
        *,
        spare_bytes: int = 0,
        within_node: bool = False,
        **options: Unpack[PeerOptions],
    ) -> None:
        super().__init__(_native.Replicas, (within_node,), group, plan, spare_bytes, **options)

    def copy_weights(self, replicas: Tensors, originals: Tensors, mapping: Tensor, experts: int | None = None) -> None:
        """Fills each slot that has an expert from that expert's row."""
        self._native.copy_weights(as_batch(replicas), as_batch(originals), mapping, experts or 0)

    def add_gradients(self, replicas: Tensors, originals: Tensors, mapping: Tensor, experts: int | None = None) -> None:
        """Adds each such slot to its expert's row, in the order of slots and then of ranks. Slots keep their values."""
        self._native.add_gradients(as_batch(replicas), as_batch(originals), mapping, experts or 0)

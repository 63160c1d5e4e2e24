"""The `lb_` methods of `EPBuffer`, which keep copies of experts within each node."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from deep_ep._arguments import listed_tensors
from deep_ep._domains import on_any_rank
from deep_ep.buffers.allocator import StorageRequest
from deep_ep.buffers.base import Part
from deep_ep.buffers.ranked import RankedBuffer
from deep_ep.utils.event import Event, EventOverlap
from expertway import InvalidArgumentError, Replicas
from expertway.transfers.peers import Tensors


class RedundantExperts(RankedBuffer):
    """Both calls are collective over the node, and asynchronous. Their `num_sms` has no effect."""

    _replicas: Replicas | None = None

    def _reserve_slots(self, request: StorageRequest) -> None:
        self.num_lb_bytes = request.num_bytes
        if not on_any_rank(self.group, self._device, request.num_bytes > 0):
            request.plan.place(torch.empty(0, dtype=torch.uint8, device=self._device))
            return
        self._replicas = Replicas(
            self.group, request.plan, spare_bytes=request.spare_bytes, within_node=True, **self._peer_options
        )
        self._parts["replicas"] = Part(self._replicas, f"redundant experts of {request.num_bytes} bytes")
        assert self.runtime is not None
        self.runtime.lb_storage = self._replicas.storage

    def lb_get_theoretical_num_sms(self) -> int:
        """The budget of both calls."""
        return (self._replicas or self._exchange).sms

    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Tensors,
        expert_weights: Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event | None = None,
    ) -> EventOverlap:
        """Fills each slot that has an expert from that expert's row."""
        slots = listed_tensors("redundant_expert_weights", redundant_expert_weights)
        own = listed_tensors("expert_weights", expert_weights)
        return self._start(Replicas.copy_weights, slots, own, redundancy_mapping, previous_event)

    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensors,
        expert_grads: Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event | None = None,
    ) -> EventOverlap:
        """Adds each such slot to its expert's row. Slots keep their values."""
        slots = listed_tensors("redundant_expert_grads", redundant_expert_grads)
        own = listed_tensors("expert_grads", expert_grads)
        return self._start(Replicas.add_gradients, slots, own, redundancy_mapping, previous_event)

    def _start(
        self,
        method: Callable[[Replicas, Tensors, Tensors, Tensor], None],
        slots: list[Tensor],
        own: list[Tensor],
        mapping: Tensor,
        previous_event: Event | None,
    ) -> EventOverlap:
        if self._replicas is None:
            raise InvalidArgumentError("lb_allocation_plan_or_num_bytes was 0, so there are no redundant experts")
        return self._streams.start(partial(method, self._replicas, slots), (own, mapping), previous_event)

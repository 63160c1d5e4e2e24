"""Tensors passed between neighbours in a ring: 2.5's `PPBuffer`, and the `pp_` methods of `ElasticBuffer`."""

from typing import Any

from torch import Tensor

from deep_ep import comm
from deep_ep._arguments import round_up
from deep_ep._sizes import whole_allocation
from deep_ep.buffers.base import Device
from deep_ep.buffers.exchanging import BARRIER_WINDOW_BYTES
from deep_ep.buffers.ranked import RankedBuffer
from expertway import InvalidArgumentError, Pipeline

__all__ = ["PPBuffer"]


class _Ring(RankedBuffer):
    """Calls run on the current stream. The SM budget is fixed at creation, so a call's `num_sms` has no effect."""

    _pipeline: Pipeline | None = None

    def _link(self, max_bytes: int, in_flight: int) -> None:
        self._neighbours = sorted({(self.rank_idx + step) % self.num_ranks for step in (-1, 1)} - {self.rank_idx})
        self._pipeline = self._replace_part(
            "pipeline",
            lambda: Pipeline(
                self.group, max_bytes=max_bytes, in_flight=in_flight, peers=self._neighbours, **self._peer_options
            ),
            f"pipeline slots for {len(self._neighbours) * in_flight * max_bytes} bytes",
        )

    def _pipeline_to(self, name: str, peer: int) -> Pipeline:
        if self._pipeline is None:
            raise InvalidArgumentError("the buffer has no pipeline; call pp_set_config first")
        if peer not in self._neighbours:
            raise InvalidArgumentError(
                f"{name} is {peer}; expected a neighbour of rank {self.rank_idx} in the ring: {self._neighbours}"
            )
        return self._pipeline


class PipelineMethods(_Ring):
    @staticmethod
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        """DeepEP's figure: slots to send from and to receive in, for two neighbours."""
        return whole_allocation(4 * round_up(num_max_tensor_bytes, 32) * num_max_inflight_tensors)

    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Collective. Tensors that have been sent but not received are lost."""
        self._link(num_max_tensor_bytes, num_max_inflight_tensors)

    def pp_send(self, t: Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        self._pipeline_to("dst_rank_idx", dst_rank_idx).send(t, dst_rank_idx)

    def pp_recv(self, t: Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        self._pipeline_to("src_rank_idx", src_rank_idx).receive(t, src_rank_idx)


class PPBuffer(_Ring):
    def __init__(
        self,
        group: Any,
        num_max_tensor_bytes: int,
        num_max_inflight_tensors: int,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(group, explicitly_destroy, device, num_gpu_timeout_secs, BARRIER_WINDOW_BYTES)
        self._link(num_max_tensor_bytes, num_max_inflight_tensors)

    barrier = comm.barrier

    def send(self, x: Tensor, dst_rank_idx: int, num_sms: int | None = None) -> None:
        self._pipeline_to("dst_rank_idx", dst_rank_idx).send(x, dst_rank_idx)

    def recv(self, x: Tensor, src_rank_idx: int, num_sms: int | None = None) -> None:
        self._pipeline_to("src_rank_idx", src_rank_idx).receive(x, src_rank_idx)

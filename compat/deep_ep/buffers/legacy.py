"""DeepEP's V1 `Buffer`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from deep_ep import _sizes, _startup
from deep_ep._arguments import refuse
from deep_ep._sizes import Config
from deep_ep.buffers.base import Device
from deep_ep.buffers.low_latency import LowLatencyMode
from deep_ep.buffers.normal import NormalMode
from deep_ep.utils.event import EventHandle, EventOverlap
from expertway import Exchange, InvalidArgumentError


class Buffer(NormalMode, LowLatencyMode):
    """Serves normal and low-latency calls in any mixture.

    The arguments that choose DeepEP's transport have no effect. Two are additions: `device`, by default the current
    GPU if there is one and otherwise the CPU, and `timeout`, the seconds that a wait for a peer may last.
    """

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: Device = None,
        timeout: float = 100.0,
    ) -> None:
        if group is None and comm is None:
            raise InvalidArgumentError("group and comm are both None; give a process group or an mpi4py communicator")
        window_bytes = _sizes.low_latency_window(num_rdma_bytes if low_latency_mode else 0)
        group = comm if group is None else group
        super().__init__(group, explicitly_destroy, device, timeout, window_bytes, carry_on=bool(enable_shrink))
        self.rank, self.group_size = self._exchange.rank, self._exchange.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.enable_shrink = enable_shrink
        self._combine_inputs = {}

    is_sm90_compiled = staticmethod(_startup.is_sm90_compiled)
    get_low_latency_rdma_size_hint = staticmethod(_sizes.get_low_latency_rdma_size_hint)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """The budget of normal-mode calls that are given no `Config`."""
        Buffer.num_sms = Config(new_num_sms).num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_local_buffer_tensor(self, *arguments: object, **options: object) -> None:
        refuse("a view of the communication memory", get_local_buffer_tensor=True)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        if not 0 <= rank_to_mask < self.group_size:
            raise InvalidArgumentError(f"rank_to_mask is {rank_to_mask}; expected 0 to {self.group_size - 1}")
        if mask:
            self._shrinkable().mask(rank_to_mask)
        else:
            self._require_unmasked([rank_to_mask])

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        self._shrinkable().masked(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        self._require_unmasked(range(self.group_size))

    def rejoin(self, group: Any = None) -> None:
        """An addition: unmasks every rank. All of `group` call it, except new processes, which create a `Buffer`."""
        group = self.group if group is None else group
        self._shrinkable().rejoin(group)
        self.group = group

    def _shrinkable(self) -> Exchange:
        if not self.enable_shrink:
            raise InvalidArgumentError("the buffer has no mask, since it was created without enable_shrink")
        return self._exchange

    def _require_unmasked(self, ranks: Iterable[int]) -> None:
        mask = self._shrinkable().masked().tolist()
        if masked := [rank for rank in ranks if mask[rank]]:
            raise InvalidArgumentError(
                f"ranks {masked} have missed calls, so one rank alone cannot unmask them; call `rejoin` on all"
            )

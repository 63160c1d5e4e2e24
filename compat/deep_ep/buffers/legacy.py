"""DeepEP's V1 `Buffer`."""

from typing import Any

from deep_ep import _sizes, _startup
from deep_ep._arguments import refuse
from deep_ep._sizes import Config
from deep_ep.buffers.base import Device
from deep_ep.buffers.low_latency import LowLatencyMode
from deep_ep.buffers.normal import NormalMode
from deep_ep.utils.event import EventHandle, EventOverlap
from expertway import InvalidArgumentError

_MASKING = "the masking of failed ranks"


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
        refuse(_MASKING, enable_shrink=enable_shrink)
        window_bytes = _sizes.low_latency_window(num_rdma_bytes if low_latency_mode else 0)
        super().__init__(comm if group is None else group, explicitly_destroy, device, timeout, window_bytes)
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
        refuse(_MASKING, low_latency_update_mask_buffer=True)

    def low_latency_query_mask_buffer(self, mask_status: object) -> None:
        refuse(_MASKING, low_latency_query_mask_buffer=True)

    def low_latency_clean_mask_buffer(self) -> None:
        refuse(_MASKING, low_latency_clean_mask_buffer=True)

from collections.abc import Callable, Mapping
from typing import Literal

from torch import Tensor

DEFAULT_WINDOW_BYTES: int
SIGNAL_STEP: int

class Error(RuntimeError):
    """The base of Expertway's errors."""

class InvalidArgumentError(Error, ValueError):
    """Refused before anything was sent. The exchange is still usable."""

# These are found while a call runs. They reach every rank and end the exchange.
class PeerTimeoutError(Error): ...
class MismatchError(Error): ...
class BadIdError(Error): ...
class CapacityError(Error): ...
class CallInterruptedError(Error): ...

class Routing:
    """Where one dispatch sent its tokens. See include/expertway/batch.hpp for the fields."""

    ranks: int
    experts: int
    local_experts: int
    topk: int
    alignment: int
    layout: Literal["grouped", "slabs", "compact"]
    tokens: int
    rows: int
    weighted: bool
    host_counts: list[int] | None
    counts: Tensor
    offsets: Tensor
    ends: Tensor
    source_tokens: Tensor
    source_counts: Tensor
    source_ends: Tensor | None
    choices: Tensor
    routes: Tensor
    def record_stream(self, stream: object) -> None:
        """`Tensor.record_stream` for all of the routing's memory."""

_BatchFields = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Routing]
_Options = Mapping[str, object]

class PendingBatch:
    def receive(self) -> None: ...
    def result(self) -> _BatchFields: ...
    def reads_input(self) -> bool: ...

class PendingTensor:
    def receive(self) -> None: ...
    def result(self) -> Tensor: ...
    def reads_input(self) -> bool: ...

class Exchange:
    def __init__(
        self,
        *,
        group_rank: int,
        group_size: int,
        all_gather: Callable[[bytes], list[bytes]],
        experts: int,
        topk: int,
        hidden: int,
        max_tokens: int,
        device: int,
        sms: int,
        timeout: float,
        window_bytes: int,
        count_traffic: bool,
        first_call: int,
        mode: str | None,
        network_bytes: int,
        carry_on: bool,
        size: int,
        rank: int | None,
        statistics: bool | None,
    ) -> None: ...
    def dispatch(
        self, x: Tensor, route: Tensor | Routing, weights: Tensor | None, options: _Options
    ) -> _BatchFields: ...
    def send_dispatch(
        self, x: Tensor, route: Tensor | Routing, weights: Tensor | None, options: _Options
    ) -> PendingBatch: ...
    def combine(self, y: Tensor, routing: Routing, weights: Tensor | None, options: _Options) -> Tensor: ...
    def send_combine(self, y: Tensor, routing: Routing, weights: Tensor | None, options: _Options) -> PendingTensor: ...
    def count_routes(self, topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]: ...
    def barrier(self) -> None: ...
    def check(self) -> None: ...
    def synchronize(self) -> None: ...
    def masked(self, out: Tensor | None) -> Tensor: ...
    def mask(self, rank: int) -> None: ...
    def rejoin(self, rank: int, size: int, all_gather: Callable[[bytes], list[bytes]]) -> None: ...
    def resources(self) -> tuple[int, int, int, int, int, int, list[int], str]: ...
    def transport(self) -> tuple[str, list[str], str, bool]: ...
    def network_traffic(self) -> list[tuple[int, int, int]]: ...
    def traffic(self) -> list[tuple[int, int, int]]: ...
    def statistics(self) -> tuple[float, int, list[int], list[tuple[int, int, int, int, int]]]: ...
    def close(self) -> None: ...

def built_with_cuda() -> bool: ...
def built_with_network() -> bool: ...
def expert_range(experts: int, ranks: int, rank: int) -> tuple[int, int]: ...
def nodes_of(rank: int, size: int, all_gather: Callable[[bytes], list[bytes]], device: int) -> list[int]: ...
def window_bytes_for(ranks: int, tokens: int, row_bytes: int, topk: int) -> int:
    """A window size with which send halves hold all of `tokens` tokens, whatever the options."""

def network_memory(ranks: int, ranks_per_node: int, relay: bool, window_bytes: int) -> tuple[int, int]:
    """The bytes of a rank's network buffers by default, and of the state between them and its window."""

def has_network_device() -> bool:
    """Whether libfabric has a suitable device of the provider that EXPERTWAY_PROVIDER names, or else of any."""

"""The PyTorch interface. Arguments are checked, and outputs laid out, by the C++ library."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from expertway import _native
from expertway._native import Routing
from expertway.autograd import calls
from expertway.autograd.handles import new_key
from expertway.batch import Batch
from expertway.debug import Checked, agree_on_debug
from expertway.environment import mistyped_variables
from expertway.group import as_group, gathering_on, ordinal, resolve_device
from expertway.options import CombineOptions, DispatchOptions
from expertway.statistics import PeerStatistics, Statistics

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A call whose send half has been issued. No kernel is resident until `receive`."""

    __slots__ = ("_native", "_wrap")

    def __init__(self, native: _native.PendingBatch | _native.PendingTensor, wrap: Callable[[Any], Result]) -> None:
        self._native = native
        self._wrap = wrap

    def receive(self) -> Result:
        """Issues the receive half on the current stream. A second call only returns the result again."""
        self._native.receive()
        return self.result

    @property
    def result(self) -> Result:
        """The outputs, whose contents are valid after `receive`. With exact sizes they exist only then."""
        return self._wrap(self._native.result())

    @property
    def reads_input(self) -> bool:
        """Whether the batch may be too large for the window, so that the receive half still reads the input rows."""
        return self._native.reads_input()


class RouteCounts(NamedTuple):
    tokens_per_rank: Tensor
    """int32 [ranks]"""
    choices_per_expert: Tensor
    """int32 [experts]"""
    token_in_rank: Tensor
    """bool [tokens, ranks]"""


class Traffic(NamedTuple):
    """Bytes that this rank has moved to or from one peer's window."""

    dispatch_bytes: int
    combine_bytes: int
    routing_bytes: int


class NetworkTraffic(NamedTuple):
    """What this rank has sent to one peer over the network."""

    bytes: int
    writes: int
    signals: int
    """Small messages that raise a counter: one for each parcel, and the credits."""


class Transport(NamedTuple):
    """How a rank reaches other nodes."""

    provider: str
    nics: list[str]
    reason: str
    """Why those NICs were chosen."""
    staged: bool
    """The NICs see only a buffer in host memory."""


def nodes_of(group: Any = None, device: torch.device | str | int | None = None) -> list[int]:
    """Collective. What `Exchange(group, device=device).nodes` would be, without creating an exchange."""
    resolved = resolve_device(device)
    with gathering_on(resolved):
        return _native.nodes_of(*as_group(group), ordinal(resolved))


class Exchange:
    """Moves tokens to their experts and back. Every rank makes the same calls in the same order.

    Args:
        group: A torch process group or an mpi4py communicator, used only here. None is torch's default group if
            there is one, and otherwise this process alone.
        experts: Over all ranks. None leaves it to each dispatch.
        topk: Calls are checked against it. None accepts any.
        hidden: Likewise.
        max_tokens: Per rank. Sizes static outputs; None makes exact sizes the default.
        device: The current GPU if there is one and the kernels were built, and otherwise the CPU.
        sms: The SMs that a call may use, or threads on the CPU.
        timeout: Seconds that any wait for a peer may last.
        window_bytes: The memory that this rank shares with its peers.
        count_traffic: Makes `traffic` count, which costs some speed.
        first_call: Where call numbers start, so that tests can cross their wrap.
        mode: Across nodes, "relay" sends one copy per node and "direct" one per rank. None follows `EXPERTWAY_MODE`,
            and otherwise relays.
        network_bytes: This rank's buffers for other nodes, beside its window. None chooses.
        autograd: False keeps every call out of autograd, for programs that make the backward calls themselves.
        debug: Checks every row, at a cost. None follows `EXPERTWAY_DEBUG`.
        carry_on: A rank that fails, or is silent for `timeout`, is masked, and calls finish without it.
        size: With `carry_on`, the ranks of the exchange, if the group has only some. The rest can `rejoin` later.
        rank: With `carry_on`, which of them this process is. None is its rank in the group.
        statistics: Makes `statistics` count. None follows `EXPERTWAY_STATISTICS`.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        experts: int | None = None,
        topk: int | None = None,
        hidden: int | None = None,
        max_tokens: int | None = None,
        device: torch.device | str | int | None = None,
        sms: int | None = None,
        timeout: float = 60.0,
        window_bytes: int = _native.DEFAULT_WINDOW_BYTES,
        count_traffic: bool = False,
        first_call: int = 0,
        mode: Literal["relay", "direct"] | None = None,
        network_bytes: int | None = None,
        autograd: bool = True,
        debug: bool | None = None,
        carry_on: bool = False,
        size: int | None = None,
        rank: int | None = None,
        statistics: bool | None = None,
    ) -> None:
        for sentence in mistyped_variables():
            warnings.warn(sentence, stacklevel=2)
        self.device = resolve_device(device)
        self.experts, self.topk, self.hidden, self.max_tokens = experts, topk, hidden, max_tokens
        self.autograd, self.carry_on = autograd, carry_on
        self._calls = 0  # Dispatches and combines so far, by which ranks name one in a backward pass.
        self._key = new_key(self)
        group_rank, group_size, all_gather = as_group(group)
        with gathering_on(self.device):
            self.debug = agree_on_debug(debug, carry_on, all_gather)
            create = partial(
                _native.Exchange,
                group_rank=group_rank,
                group_size=group_size,
                all_gather=all_gather,
                experts=experts or 0,
                topk=topk or 0,
                hidden=hidden or 0,
                max_tokens=max_tokens or 0,
                device=ordinal(self.device),
                sms=sms or 0,
                timeout=timeout,
                window_bytes=window_bytes,
                count_traffic=count_traffic,
                first_call=first_call,
                mode=mode,
                network_bytes=network_bytes or 0,
                carry_on=carry_on,
                size=size or 0,
                rank=rank,
                statistics=statistics,
            )
            self._native = create()
            if self.debug:
                shadow = create(topk=0, hidden=0, count_traffic=False, statistics=False)
                self._native = cast(_native.Exchange, Checked(self._native, shadow, group_rank, self.device))
        self._read_resources()

    def _read_resources(self) -> None:
        resources = self._native.resources()
        self.rank, self.size, self.sms, self.max_sms, self.window_bytes, self.network_bytes = resources[:6]
        self.nodes, self.mode = resources[6:]
        self.transport = Transport(*self._native.transport()) if max(self.nodes) > 0 else None

    def dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | Batch | Routing,
        topk_weights: Tensor | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Batch:
        """Sends each row of `x` [tokens, hidden] to the experts in `topk_ids` [tokens, topk]; -1 chooses nothing.

        Given a batch or its routing in place of the ids, it replays that routing: the rows, of any type (and any
        width, unless `hidden` is fixed), land in the same positions, and the host never waits.
        """
        route = topk_ids.routing if isinstance(topk_ids, Batch) else topk_ids
        return calls().dispatch(self, x, route, topk_weights, options)

    def combine(self, y: Tensor, batch: Batch | Routing, **options: Unpack[CombineOptions]) -> Tensor:
        """Brings the experts' rows `y` home and sums each token's, weighted if the batch has weights."""
        return calls().combine(self, y, batch, options)

    def send_dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | Batch | Routing,
        topk_weights: Tensor | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Pending[Batch]:
        """The send half of `dispatch`. A call must be received before the call after next begins."""
        route = topk_ids.routing if isinstance(topk_ids, Batch) else topk_ids
        return Pending(*calls().send_dispatch(self, x, route, topk_weights, options))

    def send_combine(self, y: Tensor, batch: Batch | Routing, **options: Unpack[CombineOptions]) -> Pending[Tensor]:
        """The send half of `combine`. The bias is read by the receive half."""
        return Pending(*calls().send_combine(self, y, batch, options))

    def count_routes(self, topk_ids: Tensor, experts: int | None = None) -> RouteCounts:
        """Counts where a batch would go. It involves no other rank, and ids that name no expert count nowhere."""
        return RouteCounts._make(self._native.count_routes(topk_ids, experts or 0))

    def barrier(self) -> None:
        """Later work on the current stream starts once every rank has reached its barrier."""
        self._native.barrier()

    def masked(self, out: Tensor | None = None) -> Tensor:
        """int32 [ranks]: 1 for each rank that this one has masked by this point of the stream. Needs `carry_on`.

        Such a rank's rows are absent from a dispatch or zero, and its experts may be left out of any sum.
        """
        return self._native.masked(out)

    def mask(self, rank: int) -> None:
        """Masks a rank for the later calls, without waiting for the timeout. Only `rejoin` undoes it."""
        self._native.mask(rank)

    def rejoin(self, group: Any = None) -> None:
        """Collective over `group`, whose other processes call this too or create an exchange with `carry_on`.

        Afterwards exactly the ranks outside the group are masked. Graphs stay valid, and batches do not.
        """
        members = as_group(group)
        with gathering_on(self.device):
            agree_on_debug(self.debug, self.carry_on, members.all_gather)  # As the new processes do.
            self._native.rejoin(*members)
        self._calls = 0
        self._read_resources()

    def check(self) -> None:
        """Raises if a call that has already run failed. Dispatch, combine and barrier begin with this."""
        self._native.check()

    def synchronize(self) -> None:
        """Waits for this rank's calls and for the current stream, then checks."""
        self._native.synchronize()

    def local_experts(self, rank: int | None = None, experts: int | None = None) -> range:
        """The experts of a rank, by default this one. Where they do not divide evenly, lower ranks hold one more."""
        return range(
            *_native.expert_range(experts or self.experts or 0, self.size, self.rank if rank is None else rank)
        )

    def statistics(self) -> Statistics:
        """This rank's totals so far. Needs `statistics`, and waits for this rank's calls and for the current stream."""
        seconds, calls_made, expert_tokens, peers = self._native.statistics()
        return Statistics(self.rank, seconds, calls_made, expert_tokens, [PeerStatistics(*peer) for peer in peers])

    def traffic(self) -> list[Traffic]:
        """One entry per rank. Needs `count_traffic`, and waits for this rank's calls."""
        return [Traffic(*entry) for entry in self._native.traffic()]

    def network_traffic(self) -> list[NetworkTraffic]:
        """One entry per rank. Waits for this rank's calls, and for their writes."""
        return [NetworkTraffic(*entry) for entry in self._native.network_traffic()]

    def close(self) -> None:
        """Frees the window once this rank's calls have run and no `Pending` is left. Batches stay valid."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

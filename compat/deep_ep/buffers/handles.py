"""DeepEP's handles as views of a routing.

Frameworks read few of their fields, so each is worked out when it is read. None is cached, since a graph replay
changes the routing under a handle. Read them once the dispatch has been waited for.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

import expertway
from deep_ep._arguments import edit_count, round_up
from expertway import Routing

Value = TypeVar("Value")


class _Fields(Sequence[Any]):
    """Stands in for a tuple, making each item on demand."""

    __slots__ = ()

    def _makers(self) -> Sequence[Callable[[], Any]]:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._makers())

    def __getitem__(self, index: int | slice) -> Any:
        makers = self._makers()
        return tuple(make() for make in makers[index]) if isinstance(index, slice) else makers[index]()


def _token_of_each_row(routing: Routing, rows: int) -> Tensor:
    """int32 [rows]: each row's token index on its home, or -1."""
    routes = expertway.routes(routing)
    used = routes.rows >= 0
    tokens = routing.counts.new_full((rows,), -1)
    tokens[routes.rows[used]] = routes.token.int()[:, None].expand_as(used)[used]
    return tokens


class NormalHandle(_Fields):
    """The tuple of V1's normal mode. The items that describe DeepEP's own queues are None."""

    __slots__ = ("by_mask", "foreign", "in_rank", "internode", "routing")

    def __init__(self, routing: Routing, in_rank: Tensor, internode: bool, by_mask: bool = False) -> None:
        self.routing = routing
        self.in_rank = in_rank
        self.internode = internode
        """Whether it has the ten items of DeepEP's handle for several nodes, and not the six for one."""
        self.by_mask = by_mask
        """Whether the routing's choices are the ranks in a hand-made mask, and not the experts."""
        self.foreign: Tensor | None = None
        """If so, and ids were sent: which columns of the received rows name no local expert."""

    def record_stream(self, stream: Any) -> None:
        self.routing.record_stream(stream)
        if self.foreign is not None:
            self.foreign.record_stream(stream)

    def _makers(self) -> Sequence[Callable[[], Any]]:
        routing, ranks = self.routing, self.routing.ranks
        makers: dict[int, Callable[[], Any]]
        if self.internode:
            length, makers = 10, {0: lambda: self.in_rank, 6: lambda: routing.source_ends}
        else:
            length = 6
            makers = {
                0: lambda: expertway.source_ends(routing)[:, None].expand(ranks, ranks),
                3: lambda: _token_of_each_row(routing, routing.rows),
                4: lambda: self.in_rank,
            }
        return [makers.get(index, lambda: None) for index in range(length)]


class LowLatencyHandle(_Fields):
    """The tuple (src_info, layout_range, max tokens, hidden, experts) of V1's low-latency mode."""

    __slots__ = ("hidden", "max_tokens", "routing", "topk_edits", "topk_idx")

    def __init__(self, routing: Routing, topk_idx: Tensor, max_tokens: int, hidden: int) -> None:
        self.routing = routing
        self.topk_idx = topk_idx
        self.topk_edits = edit_count(topk_idx)
        self.max_tokens = max_tokens
        self.hidden = hidden

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.routing.local_experts, self.routing.rows, self.hidden

    def _makers(self) -> Sequence[Callable[[], Any]]:
        return (
            self._src_info,
            self._layout_range,
            lambda: self.max_tokens,
            lambda: self.hidden,
            lambda: self.routing.experts,
        )

    def _src_info(self) -> Tensor:
        experts, rows, _ = self.shape
        return _token_of_each_row(self.routing, experts * rows).view(experts, rows)

    def _layout_range(self) -> Tensor:
        counts = self.routing.source_counts.t().long().contiguous()
        return (counts.cumsum(1) - counts) << 32 | counts


class _OnDemand(Generic[Value]):
    """Like `property`, except that a caller may assign a value of its own, as to DeepEP's plain attributes."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make

    def __get__(self, handle: object, owner: type | None = None) -> Value:
        return self._make(handle) if handle is not None else self  # type: ignore[return-value]


class EPHandle:
    """The routing of one `ElasticBuffer` or `EPBuffer` dispatch."""

    # DeepEP's state for relays and for sorting. Rows arrive in their final order here.
    token_metadata_at_forward = None
    channel_linked_list = None
    cached_recv_src_metadata_before_sort = None

    _ids_copy: Tensor | None = None

    def __init__(
        self,
        routing: Routing,
        topk_idx: Tensor,
        copy_ids: bool,
        do_expand: bool,
        max_tokens: int,
        num_sms: int,
        scaleout_ranks: int,
    ) -> None:
        self.routing = routing
        self._scaleout_ranks = scaleout_ranks
        self.do_expand = do_expand
        self.num_max_tokens_per_rank = max_tokens
        self.num_sms = num_sms
        if copy_ids:
            self._ids_dtype = topk_idx.dtype
        else:
            self.topk_idx = topk_idx

    def record_stream(self, stream: Any) -> None:
        self.routing.record_stream(stream)

    @_OnDemand
    def num_experts(self) -> int:
        return self.routing.experts

    @_OnDemand
    def expert_alignment(self) -> int:
        return self.routing.alignment

    @_OnDemand
    def topk_idx(self) -> Tensor:
        """Rebuilt from the routing, which saves each dispatch a copy, and always into the same tensor."""
        ids = expertway.sent_ids(self.routing)
        if self._ids_copy is None:
            with torch.inference_mode(False):  # It outlives the caller's mode.
                self._ids_copy = torch.empty(ids.shape, dtype=self._ids_dtype, device=ids.device)
        return self._ids_copy.copy_(ids)

    @_OnDemand
    def num_recv_tokens(self) -> int:
        routing = self.routing
        if routing.host_counts is None:
            return routing.ranks * self.num_max_tokens_per_rank
        return int(expertway.source_ends(routing)[-1]) if self.do_expand else routing.rows

    @_OnDemand
    def num_expanded_tokens(self) -> int:
        routing = self.routing
        if routing.host_counts is not None:
            return sum(self.num_recv_tokens_per_expert_list)
        return most_expanded_rows(self.num_recv_tokens, routing.topk, routing.local_experts, routing.alignment)

    @_OnDemand
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        """Empty if the host did not wait."""
        alignment = self.routing.alignment
        return [round_up(count, alignment) for count in self.routing.host_counts or ()]

    @_OnDemand
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """In hybrid mode, the ranks with the same index in their nodes count together."""
        ends = expertway.source_ends(self.routing)
        if self._scaleout_ranks == 1:
            return ends
        counts = ends.diff(prepend=ends.new_zeros(1)).view(self._scaleout_ranks, -1)
        return counts.sum(0).cumsum(0, dtype=torch.int32)

    @_OnDemand
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        return self.routing.ends if self.do_expand else self.routing.offsets[1:]

    @_OnDemand
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self.routing.counts

    @_OnDemand
    def recv_src_metadata(self) -> Tensor:
        """Waits for the device. Unused rows are -1."""
        routing = self.routing
        source, token, rows = expertway.routes(routing)
        max_tokens = self.num_max_tokens_per_rank or routing.source_tokens.max()
        last_column = ((rows >= 0) * torch.arange(routing.topk, device=rows.device)).amax(1)
        metadata = routing.counts.new_full((self.num_recv_tokens, routing.topk + 2), -1)
        known = (source * max_tokens + token, source * routing.topk + last_column, rows)
        metadata[: len(source)] = torch.column_stack(known)
        return metadata

    @_OnDemand
    def dst_buffer_slot_idx(self) -> Tensor:
        """-1 throughout: a token is staged at home, and holds no slot in any destination's buffer."""
        return self.routing.counts.new_full((self.routing.tokens, self.routing.topk), -1)


def most_expanded_rows(tokens: int, topk: int, local_experts: int, alignment: int) -> int:
    """DeepEP's static size for `tokens` received tokens, which callers repeat in sizing their own tensors."""
    return round_up(tokens * min(topk, local_experts) + (alignment - 1) * local_experts, alignment)

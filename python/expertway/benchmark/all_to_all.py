"""Dispatch and combine from plain PyTorch operators and all-to-all, written to be as fast as they allow.

As in Expertway, a token crosses once per rank and direction. Every large buffer is reused.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from expertway.benchmark.workload import Case, Workload
from expertway.launch import Rank

# embedding_bag cannot write into a given tensor. Results this small stay in the cache and in the allocator's hands,
# whereas one large result is mapped and faulted in afresh on every call.
CHUNK_BAGS = 128


def _sum_bags(_out: Tensor, rows: Tensor, members: Tensor, sizes: Tensor, weights: Tensor | None = None) -> Tensor:
    """Row i of the result is the sum of the next sizes[i] rows that `members` names."""
    return embedding_bag(members, rows, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weights)


def _sum_bags_in_chunks(
    out: Tensor, rows: Tensor, members: Tensor, sizes: Tensor, weights: Tensor | None = None
) -> Tensor:
    bounds = pad(sizes.cumsum(0), (1, 0)).tolist()
    for first in range(0, len(sizes), CHUNK_BAGS):
        end = min(first + CHUNK_BAGS, len(sizes))
        part = slice(bounds[first], bounds[end])
        out[first:end] = _sum_bags(
            out, rows, members[part], sizes[first:end], None if weights is None else weights[part]
        )
    return out[: len(sizes)]


class Arrival(NamedTuple):
    rows: Tensor
    scales: Tensor | None
    wanted: Tensor
    """bool [tokens, ranks]"""
    token: Tensor
    """Of each row that was sent."""
    sent: list[int]
    received: list[int]
    ids: Tensor
    """Of each visiting token, as are the next two."""
    weights: Tensor
    here: Tensor | None
    order: Tensor | None
    """Sorts the choices that are `here` by expert. None for compact rows."""


class AllToAll:
    """The ranks' shares of the experts must be equal. Unless `chunked`, each sum is one call of embedding_bag."""

    def __init__(self, rank: Rank, case: Case) -> None:
        self.rank, self.case = rank, case
        self.local_experts = case.experts // rank.size
        self._buffers: dict[str, Tensor] = {}

    def round_trip(self, x: Tensor, ids: Tensor, weights: Tensor, chunked: bool) -> Tensor:
        """The experts are the identity."""
        arrival = self.dispatch(x, None, ids, weights)
        return self.combine(arrival.rows, arrival, weighted=True, chunked=chunked)

    def dispatch(self, x: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor) -> Arrival:
        # One copy of a token goes to each rank that it chose.
        wanted = x.new_zeros(len(x), self.rank.size, dtype=torch.bool).scatter_(1, ids // self.local_experts, True)
        token = wanted.T.nonzero()[:, 1]
        ones = [1] * self.rank.size
        counts = wanted.sum(0)
        sent, received = counts.tolist(), self._all_to_all(counts, ones, ones).tolist()
        packed = torch.index_select(x, 0, token, out=self._room("home", len(token), x))
        visitors = self._all_to_all(packed, sent, received, "visiting")
        columns = [ids.float(), weights] + ([] if scales is None else [scales])
        routing = self._all_to_all(torch.cat(columns, 1)[token], sent, received)
        their_ids, their_weights, *their_scales = routing.split_with_sizes([each.shape[1] for each in columns], 1)
        scales = their_scales[0] if their_scales else None
        if self.case.mode == "compact":
            return Arrival(visitors, scales, wanted, token, sent, received, their_ids, their_weights, None, None)

        # Rows are laid out by expert.
        here = their_ids.long() // self.local_experts == self.rank.rank
        order = their_ids[here].argsort(stable=True)
        visitor = here.nonzero()[order, 0]
        rows = torch.index_select(visitors, 0, visitor, out=self._room("experts", len(order), x))
        scales = None if scales is None else scales[visitor]
        return Arrival(rows, scales, wanted, token, sent, received, their_ids, their_weights, here, order)

    def combine(self, y: Tensor, arrival: Arrival, weighted: bool, chunked: bool) -> Tensor:
        """Each rank sums its experts' rows, and the home sums the ranks'."""
        sum_bags = _sum_bags_in_chunks if chunked else _sum_bags
        if arrival.here is not None and arrival.order is not None:
            weights = arrival.weights[arrival.here].to(y.dtype) if weighted else None
            room = self._room("visiting", len(arrival.here), y)
            y = sum_bags(room, y, arrival.order.argsort(), arrival.here.sum(1), weights)
        returned = self._all_to_all(y, arrival.received, arrival.sent, "home")
        out = self._room("out", len(arrival.wanted), y)
        return sum_bags(out, returned, arrival.token.argsort(stable=True), arrival.wanted.sum(1))

    def _room(self, buffer: str, rows: int, like: Tensor) -> Tensor:
        """Buffers grow in the first trip. The worst case would not fit a GPU of a large group."""
        size = rows * self.case.hidden * like.element_size()
        if buffer not in self._buffers or len(self._buffers[buffer]) < size:
            self._buffers[buffer] = like.new_empty(size, dtype=torch.uint8)
        return self._buffers[buffer][:size].view(like.dtype).view(rows, self.case.hidden)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int], buffer: str | None = None) -> Tensor:
        count = sum(received)
        out = rows.new_empty(count, *rows.shape[1:]) if buffer is None else self._room(buffer, count, rows)
        dist.all_to_all_single(out, rows, received, sent, self.rank.group)
        return out


class AllToAllWorkload(Workload[Arrival]):
    """It is given FP8 rows even where the others cast, and packs by expert where they fill slabs."""

    def __init__(self, rank: Rank, case: Case, group: dist.ProcessGroup) -> None:
        super().__init__(rank, case)
        self.graphed = False  # The sizes go through the host.
        self._baseline = AllToAll(rank._replace(group=group), case)
        self._sent = self.rows.view(torch.uint8) if case.fp8 else self.rows  # Backends and operators lack FP8.

    def dispatch(self) -> Arrival:
        return self._baseline.dispatch(self._sent, self.scales, self.ids, self.weights)

    def combine(self, received: Arrival) -> Tensor:
        chunked = self.rank.device.type == "cpu"
        return self._baseline.combine(self.y, received, weighted=self.case.mode != "grouped", chunked=chunked)

    def rows_of(self, received: Arrival) -> tuple[Tensor, Tensor | None]:
        return received.rows.view(self.rows.dtype), received.scales

    def spans_of(self, received: Arrival) -> list[tuple[int, int]]:
        local = received.ids[received.here].long() % self._baseline.local_experts
        counts = local.bincount(minlength=self._baseline.local_experts)
        return list(zip((counts.cumsum(0) - counts).tolist(), counts.tolist(), strict=True))

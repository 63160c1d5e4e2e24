"""Dispatch and combine from plain PyTorch operators and gloo, written to be as fast as they allow.

As in Expertway, a token crosses once per rank and direction. Every large buffer is reused.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from expertway.launch import Rank
from workload import Case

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


class GlooBaseline:
    def __init__(self, rank: Rank, case: Case) -> None:
        self.rank = rank
        self.local_experts = case.experts // rank.size
        self.home_rows, self.visiting_rows, self.expert_rows, self.out = (
            torch.empty(rows_per_token * case.tokens, case.hidden, dtype=torch.bfloat16)
            for rows_per_token in (rank.size, rank.size, rank.size * case.topk, 1)
        )

    def round_trip(self, x: Tensor, ids: Tensor, weights: Tensor, chunked: bool) -> Tensor:
        """The experts are the identity. Unless `chunked`, each sum is one call of embedding_bag."""
        sum_bags = _sum_bags_in_chunks if chunked else _sum_bags
        # One copy of a token goes to each rank that it chose.
        wanted = torch.zeros(len(x), self.rank.size, dtype=torch.bool).scatter_(1, ids // self.local_experts, True)
        token = wanted.T.nonzero()[:, 1]
        ones = [1] * self.rank.size
        sent = wanted.sum(0).tolist()
        received = self._all_to_all(torch.tensor(sent), ones, ones).tolist()
        packed = torch.index_select(x, 0, token, out=self.home_rows[: len(token)])
        visitors = self._all_to_all(packed, sent, received, self.visiting_rows)
        routing = self._all_to_all(torch.cat([ids.float(), weights], 1)[token], sent, received)
        their_ids, their_weights = routing.chunk(2, 1)

        # Rows are laid out by expert.
        here = their_ids.long() // self.local_experts == self.rank.rank
        order = their_ids[here].argsort(stable=True)
        y = torch.index_select(visitors, 0, here.nonzero()[order, 0], out=self.expert_rows[: len(order)])

        # Each rank sums its experts' rows, and the home sums the ranks'.
        partial = sum_bags(self.visiting_rows, y, order.argsort(), here.sum(1), their_weights[here].to(y.dtype))
        returned = self._all_to_all(partial, received, sent, self.home_rows)
        return sum_bags(self.out, returned, token.argsort(stable=True), wanted.sum(1))

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int], buffer: Tensor | None = None) -> Tensor:
        out = rows.new_empty(sum(received), *rows.shape[1:]) if buffer is None else buffer[: sum(received)]
        dist.all_to_all_single(out, rows, received, sent, self.rank.group)
        return out

"""V1's normal mode: the compact layout, summed by rank."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_ep._arguments import Bias, Rows, edit_count, join_rows, round_up, split_rows
from deep_ep._sizes import Config
from deep_ep.buffers.exchanging import ExchangingBuffer
from deep_ep.buffers.handles import NormalHandle
from deep_ep.utils.event import Event, EventOverlap
from expertway import DispatchOptions, InvalidArgumentError

# An attribute of the masks that `get_dispatch_layout` returns, which says what they were made from.
_ORIGIN = "_expertway_origin"
_RANKS_PER_RDMA_BLOCK = 8


def _origin(in_rank: Tensor, topk_idx: Tensor, experts: int) -> tuple[int, ...]:
    return id(topk_idx), edit_count(topk_idx), edit_count(in_rank), experts


class NormalMode(ExchangingBuffer):
    num_sms = 20

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        exchange, nodes = self._exchange, self._domains.physical()[0]
        # DeepEP takes every 8 ranks for a node, so its callers expect the forms for several nodes beyond that.
        self._internode = nodes > 1 or exchange.size > _RANKS_PER_RDMA_BLOCK
        # Made now, because a graph cannot capture the copy to the device.
        members = [[node == each for each in exchange.nodes] for node in range(nodes)]
        self._node_members = torch.tensor(members, device=exchange.device) if nodes > 1 else None

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Returns the tokens per rank, per RDMA rank and per expert, `is_token_in_rank`, and the event."""
        return self._streams.run(self._layout, (topk_idx, num_experts), previous_event, async_finish)

    def dispatch(
        self,
        x: Rows,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap]:
        """Returns the rows, their local ids and weights, the rows per expert, the handle and the event."""
        sms = (config or self).num_sms or None
        if handle is not None:
            if topk_idx is not None:
                raise InvalidArgumentError("topk_idx was given with a handle, which already fixes the routing")
            return self._streams.run(self._replay, (x, handle, topk_weights, sms), previous_event, async_finish)
        if is_token_in_rank is None or num_tokens_per_expert is None:
            raise InvalidArgumentError("without a handle, dispatch needs is_token_in_rank and num_tokens_per_expert")
        if expert_alignment < 1:
            raise InvalidArgumentError(f"expert_alignment is {expert_alignment}; expected at least 1")
        options: DispatchOptions = {
            "layout": "compact",
            "exact": not num_worst_tokens,
            "capacity": num_worst_tokens or None,
            "sms": sms,
        }
        arguments = (x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights, expert_alignment, options)
        return self._streams.run(self._dispatch, arguments, previous_event, async_finish)

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum, the sum of `topk_weights` over the ranks, and the event."""
        arguments = (x, handle, topk_weights, bias, (config or self).num_sms or None)
        return self._streams.run(self._combine, arguments, previous_event, async_finish)

    internode_dispatch = dispatch
    internode_combine = combine

    def _layout(self, topk_idx: Tensor, experts: int) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        # Only a tensor made outside inference mode shows that it has been edited.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            per_rank, per_expert, in_rank = self._exchange.count_routes(topk_idx, experts)
        # Holding `topk_idx` keeps its identity from passing to another tensor.
        setattr(in_rank, _ORIGIN, (_origin(in_rank, topk_idx, experts), topk_idx))
        return per_rank, self._tokens_per_rdma_rank(in_rank), per_expert, in_rank

    def _tokens_per_rdma_rank(self, in_rank: Tensor) -> Tensor | None:
        if self._node_members is not None:
            return (in_rank[:, None] & self._node_members).any(2).sum(0, dtype=torch.int32)
        if not self._internode:
            return None
        blocks = pad(in_rank, (0, -self._exchange.size % _RANKS_PER_RDMA_BLOCK))
        return torch.unflatten(blocks, 1, (-1, _RANKS_PER_RDMA_BLOCK)).any(2).sum(0, dtype=torch.int32)

    def _dispatch(
        self,
        x: Rows,
        in_rank: Tensor,
        per_expert: Tensor,
        topk_idx: Tensor | None,
        weights: Tensor | None,
        alignment: int,
        options: DispatchOptions,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int], NormalHandle]:
        rows, options["scales"] = split_rows(x)
        experts = per_expert.numel()
        if topk_idx is not None and getattr(in_rank, _ORIGIN, (None,))[0] == _origin(in_rank, topk_idx, experts):
            options["experts"] = experts
            batch = self._exchange.dispatch(rows, topk_idx, weights, **options)
            ids, weights, counts = batch.ids, batch.weights, batch.routing.host_counts
            handle = NormalHandle(batch.routing, in_rank, self._internode)
        else:
            # The mask may say anything, so each rank is treated as one expert and the ids follow as more rows.
            options["experts"] = self._exchange.size
            batch = self._exchange.dispatch(rows, self._ranks_in(in_rank, len(rows)), **options)
            handle = NormalHandle(batch.routing, in_rank, self._internode, by_mask=True)
            local = self._exchange.local_experts(experts=experts)
            ids = None if topk_idx is None else self._send_ids(topk_idx, handle, local, options["sms"])
            weights = None if weights is None else self._send_weights(weights, handle, options["sms"])
            counts = (
                self._add_over_ranks(per_expert, options["sms"])[local.start : local.stop] if options["exact"] else []
            )
        aligned = [round_up(count, alignment) for count in counts or ()]
        return join_rows(batch.x, batch.scales), ids, weights, aligned, handle

    def _replay(
        self, x: Rows, handle: NormalHandle, weights: Tensor | None, sms: int | None
    ) -> tuple[Rows, None, Tensor | None, None, None]:
        rows, scales = split_rows(x)
        batch = self._exchange.dispatch(
            rows, handle.routing, None if handle.by_mask else weights, scales=scales, sms=sms
        )
        weights = self._send_weights(weights, handle, sms) if handle.by_mask and weights is not None else batch.weights
        return join_rows(batch.x, batch.scales), None, weights, None, None

    def _combine(
        self, x: Tensor, handle: NormalHandle, weights: Tensor | None, bias: Bias, sms: int | None
    ) -> tuple[Tensor, Tensor | None]:
        combine, routing = self._exchange.combine, handle.routing
        if weights is None or handle.by_mask:
            out = combine(x, routing, bias=bias, sms=sms)
            return out, None if weights is None else combine(weights.float(), routing, sms=sms)
        summed = self._weights_for(routing)
        return combine(x, routing, bias=bias, values=weights, out_values=summed, add_values=True, sms=sms), summed

    def _ranks_in(self, in_rank: Tensor, tokens: int) -> Tensor:
        """[tokens, ranks] ids that name each rank where the mask is set."""
        shape = [tokens, self._exchange.size]
        if list(in_rank.shape) != shape:
            raise InvalidArgumentError(f"is_token_in_rank has shape {list(in_rank.shape)}; expected {shape}")
        return torch.where(in_rank.bool(), torch.arange(shape[1], device=in_rank.device), -1).contiguous()

    def _send_ids(self, topk_idx: Tensor, handle: NormalHandle, local: range, sms: int | None) -> Tensor:
        """Returns the local ids of the received rows, and notes in the handle which columns are not local."""
        # Shifted by one, so that the zeros of unused rows choose nothing.
        ids = self._exchange.dispatch(topk_idx + 1, handle.routing, zero="unused", sms=sms).x - (1 + local.start)
        handle.foreign = (ids < 0) | (ids >= len(local))
        return ids.masked_fill_(handle.foreign, -1)

    def _send_weights(self, weights: Tensor, handle: NormalHandle, sms: int | None) -> Tensor:
        received = self._exchange.dispatch(weights.float(), handle.routing, sms=sms).x
        return received if handle.foreign is None else received.masked_fill_(handle.foreign, 0)

    def _add_over_ranks(self, counts: Tensor, sms: int | None) -> list[int]:
        """Sends `counts` to every rank as one token."""
        ranks = self._exchange.size
        everyone = torch.arange(ranks, device=counts.device)[None]
        batch = self._exchange.dispatch(counts[None], everyone, layout="compact", experts=ranks, exact=True, sms=sms)
        return batch.x.sum(0).tolist()

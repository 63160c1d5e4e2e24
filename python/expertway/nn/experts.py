"""A rank's share of a layer's experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, silu
from torch.nn.parallel import DistributedDataParallel

from expertway._native import InvalidArgumentError
from expertway.autograd.backward import ROW_TYPES
from expertway.batch import Batch
from expertway.exchange import Exchange
from expertway.nn.halves import Halves
from expertway.nn.slots import SpareSlots

_ROW_MULTIPLE = 8  # Grouped products need rows of a multiple of 16 bytes, in the narrowest type.


class Experts(nn.Module):
    """Gated MLPs, `down(activation(gate(x)) * up(x))`, for a router of your own. Every rank calls it together.

    Args:
        exchange: Moves the tokens, and may serve any number of layers. Its `max_tokens` makes sizes static.
        experts: Over all ranks.
        topk: The choices per token.
        hidden: The width of a token.
        width: The width within an expert.
        device: By default the exchange's.
    """

    def __init__(
        self,
        exchange: Exchange,
        *,
        experts: int,
        topk: int,
        hidden: int,
        width: int,
        activation: Callable[[Tensor], Tensor] = silu,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(exchange, experts, topk, hidden, width)
        self.exchange, self.activation = exchange, activation
        self.experts, self.topk, self.hidden, self.width = experts, topk, hidden, width
        self.local_experts = exchange.local_experts(experts=experts)
        self.averages_gradients = False  # Set by `data_parallel`.
        self.spare: SpareSlots | None = None  # Set by `add_spare_slots`.
        local, device = len(self.local_experts), device or exchange.device
        self.gate_up_proj = nn.Parameter(torch.empty(local, 2 * width, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(local, hidden, width, device=device, dtype=dtype))
        self.reset_parameters()

    @property
    def matrices(self) -> tuple[nn.Parameter, nn.Parameter]:
        return self.gate_up_proj, self.down_proj

    def reset_parameters(self) -> None:
        """Uniform, like `nn.Linear`. One torch seed gives the same distinct experts over any number of ranks."""
        if self.down_proj.is_meta:
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        for nth, expert in enumerate(self.local_experts):
            generator = torch.Generator(self.down_proj.device).manual_seed(seed + expert)
            for matrices in self.matrices:
                bound = matrices.shape[-1] ** -0.5
                matrices.detach()[nth].uniform_(-bound, bound, generator=generator)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """The weighted sum of the chosen experts' results for each row of `x` [tokens, hidden]."""
        self._check_wrapper()
        if x.dim() != 2 or x.shape[1] != self.hidden:
            raise InvalidArgumentError(f"x has shape {list(x.shape)}; expected [tokens, {self.hidden}]")
        dtype = self._row_type()
        if x.dtype != dtype and not torch.is_autocast_enabled(x.device.type):
            raise InvalidArgumentError(f"x is {x.dtype}, but the experts are {dtype}")
        return self._run(x.to(dtype), topk_ids, topk_weights)[0].to(x.dtype)

    def apply_locally(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Runs this rank's experts on rows that are grouped by expert. `ends` is int32 [local experts]."""
        return self._mlps(rows, self.matrices, ends)

    def serve_peers(self) -> bool:
        """Takes part in the other ranks' `forward` without tokens. Returns whether any of them had some."""
        device = self.exchange.device
        x = torch.empty(0, self.hidden, dtype=self._row_type(), device=device)
        ids = torch.empty(0, self.topk, dtype=torch.int64, device=device)
        _, batch = self._run(x, ids, ids.float())
        return bool(batch.routing.source_tokens.any())

    def extra_repr(self) -> str:
        held = f"{self.local_experts.start} to {self.local_experts.stop - 1}"
        return f"experts {held} of {self.experts}, topk={self.topk}, hidden={self.hidden}, width={self.width}"

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Batch]:
        if self.spare is None:
            # Empty rows come only after the last expert's, where grouped products never look.
            batch = self.exchange.dispatch(x, ids, weights, experts=self.experts, zero="none")
            return self.exchange.combine(self.apply_locally(batch.x, batch.routing.ends), batch), batch
        if torch.compiler.is_dynamo_compiling():
            from expertway.nn.untraced import run_with_replicas

            untraced: tuple[Tensor, Batch] = run_with_replicas(self, self.spare, x, ids, weights)
            return untraced
        return self._run_with_replicas(self.spare, x, ids, weights)

    def _run_with_replicas(self, spare: SpareSlots, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Batch]:
        matrices = spare.follow(self.matrices)
        batch = self.exchange.dispatch(
            x, ids, weights, experts=len(spare.held), expert_map=spare.expert_map, zero="none"
        )
        spare.loads.add_(batch.counts)
        halves = Halves(batch.routing, len(self.local_experts))
        out = self.exchange.combine(halves.join(*map(self._mlps, halves.split(batch.x), matrices, halves.ends)), batch)
        spare.guard(out)
        return out, batch

    def _mlps(self, rows: Tensor, matrices: Sequence[Tensor], ends: Tensor) -> Tensor:
        gate_up, down = matrices
        gate, up = _grouped_linear(rows, gate_up, ends).chunk(2, dim=-1)
        return _grouped_linear(self.activation(gate) * up, down, ends)

    def _row_type(self) -> torch.dtype:
        device_type = self.exchange.device.type
        dtype = (
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else self.down_proj.dtype
        )
        if dtype not in ROW_TYPES:
            raise InvalidArgumentError(f"the experts are {dtype}; expected bfloat16, float16 or float32")
        return dtype

    def _check_wrapper(self) -> None:
        if not self.averages_gradients and self.exchange.size > 1 and DistributedDataParallel._active_ddp_module:
            raise InvalidArgumentError(
                "DistributedDataParallel has overwritten this rank's experts with rank 0's; "
                "load the model again, and wrap it with expertway.nn.data_parallel"
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        """Accepts all experts as well as this rank's."""
        for name, _ in self.named_parameters(prefix.removesuffix("."), recurse=False):
            if name in state_dict and state_dict[name].shape[:1] == (self.experts,):
                state_dict[name] = self.share_of(state_dict[name])
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def share_of(self, everyones: Tensor) -> Tensor:
        """This rank's part of a tensor [experts, ...]. It is a copy, so that the rest can be freed."""
        return everyones.detach()[self.local_experts.start : self.local_experts.stop].clone()


def _check_sizes(exchange: Exchange, experts: int, topk: int, hidden: int, width: int) -> None:
    if experts < exchange.size:
        raise InvalidArgumentError(f"experts is {experts}; expected at least one for each of {exchange.size} ranks")
    if not 1 <= topk <= experts:
        raise InvalidArgumentError(f"topk is {topk}; expected 1 to {experts}")
    for name, size in (("hidden", hidden), ("width", width)):
        if size < 1 or size % _ROW_MULTIPLE:
            raise InvalidArgumentError(f"{name} is {size}; expected a positive multiple of {_ROW_MULTIPLE}")
    if not exchange.autograd:
        raise InvalidArgumentError("the exchange has autograd=False, so the experts would get no gradients")


def _grouped_linear(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    transposed = matrices.to(rows.dtype).mT
    if torch.compiler.is_dynamo_compiling():
        from expertway.nn.opaque_product import opaque_grouped_mm

        product: Tensor = opaque_grouped_mm(rows, transposed, ends)
        return product
    return grouped_mm(rows, transposed, offs=ends)

"""DeepEP's argument conventions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from expertway import InvalidArgumentError
from expertway.transfers.peers import Tensors, as_batch

topk_idx_t = torch.int64

Rows = Tensor | tuple[Tensor, Tensor]
"""Token rows, or quantised rows with their scales."""
Shapes = Sequence[int] | Sequence[Sequence[int]]
Bias = Tensor | tuple[Tensor, Tensor] | None


def split_rows(x: Rows) -> tuple[Tensor, Tensor | None]:
    return x if isinstance(x, (tuple, list)) else (x, None)


def join_rows(rows: Tensor, scales: Tensor | None) -> Rows:
    return rows if scales is None else (rows, scales)


def listed_tensors(name: str, tensors: Tensors) -> list[Tensor]:
    if not isinstance(tensors, (Tensor, Sequence)):
        raise InvalidArgumentError(f"{name} is a {type(tensors).__name__}; expected a tensor or a sequence of them")
    batch = list(as_batch(tensors))
    for index, tensor in enumerate(batch):
        if not isinstance(tensor, Tensor):
            raise InvalidArgumentError(f"{name}[{index}] is a {type(tensor).__name__}; expected a tensor")
    return batch


def listed_shapes(shapes: Sequence[Any]) -> tuple[list[Sequence[int]], bool]:
    """One shape or a sequence of them as a list, and whether it was a sequence of them."""
    batched = len(shapes) > 0 and isinstance(shapes[0], Sequence)
    return (list(shapes) if batched else [shapes]), batched


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def edit_count(tensor: Tensor) -> int:
    """Changes when the tensor is edited in place. PyTorch keeps no count for those made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def refuse(feature: str, **arguments: object) -> None:
    """Raises for the first argument that asks for `feature`, since ignoring it could change results."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"{name} asks for {feature}, which Expertway's deep_ep does not have")

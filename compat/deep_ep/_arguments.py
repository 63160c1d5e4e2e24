"""DeepEP's argument conventions."""

import torch
from torch import Tensor

topk_idx_t = torch.int64

Rows = Tensor | tuple[Tensor, Tensor]
"""Token rows, or quantised rows with their scales."""
Bias = Tensor | tuple[Tensor, Tensor] | None


def split_rows(x: Rows) -> tuple[Tensor, Tensor | None]:
    return x if isinstance(x, (tuple, list)) else (x, None)


def join_rows(rows: Tensor, scales: Tensor | None) -> Rows:
    return rows if scales is None else (rows, scales)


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

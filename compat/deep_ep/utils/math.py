"""The arithmetic that programs written for DeepEP import from here, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_ep._arguments import round_up

_GROUP = 128  # Channels per scale.
_LARGEST_FP8 = 448.0


def align(x: int, y: int) -> int:
    return round_up(x, y)


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def safe_div(a: float, b: float) -> float:
    """0 / 0 is 0."""
    return a / b if a else 0


def count_bytes(*tensors: Any) -> int:
    """Of tensors, in any nesting of lists and tuples. None has none."""
    return sum(each.nbytes if isinstance(each, Tensor) else count_bytes(*(each or ())) for each in tensors)


def calc_diff(x: Tensor, y: Tensor) -> float:
    """The squared distance of x + 1 and y + 1, over the sum of their squared lengths."""
    first, second = x.double() + 1, y.double() + 1
    return float((first - second).square().sum() / (first.square() + second.square()).sum())


def per_token_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 [tokens, hidden], and a float32 scale for each 128 channels."""
    tokens, hidden = x.shape
    groups = pad(x.float(), (0, -hidden % _GROUP)).reshape(tokens, ceil_div(hidden, _GROUP), _GROUP)
    largest = groups.abs().amax(-1).clamp_min(1e-4)
    scaled = (groups * (_LARGEST_FP8 / largest)[..., None]).flatten(1)
    return scaled[:, :hidden].contiguous().to(torch.float8_e4m3fn), largest / _LARGEST_FP8


def per_token_cast_back(x_fp8: Tensor, x_scales: Tensor) -> Tensor:
    """bfloat16 rows. Scales of int32 hold four UE8M0 bytes each."""
    if x_scales.dtype == torch.int32:
        exponents = torch.stack([x_scales >> shift & 0xFF for shift in range(0, 32, 8)], -1).flatten(1)
        x_scales = (exponents << 23).view(torch.float32)
    return (x_fp8.float() * x_scales.repeat_interleave(_GROUP, 1)[:, : x_fp8.shape[1]]).bfloat16()

"""Quantised rows in torch operations, for the benchmarks' inputs and their stand-in experts."""

from typing import Literal

import torch
from torch import Tensor

from expertway.debug import casts

Format = Literal["fp8", "mxfp8", "nvfp4"]

SCALE_GROUP = casts.FP8_GROUP
GLOBAL_SCALE = 256.0  # For NVFP4: values up to 10.5 then fit.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def global_scale_on(device: torch.device) -> Tensor:
    return torch.tensor([GLOBAL_SCALE], device=device)


def quantize(x: Tensor, to: Format) -> tuple[Tensor, Tensor]:
    if to == "nvfp4":
        return casts.to_nvfp4(x, global_scale_on(x.device))
    return casts.to_mxfp8(x) if to == "mxfp8" else casts.to_fp8(x, "float")


def dequantize(rows: Tensor, scales: Tensor | None) -> Tensor:
    """The types tell the format. Rows are whole groups of 128."""
    if scales is None:
        return rows.float()
    if scales.dtype == torch.float32:
        return rows.float() * scales.repeat_interleave(SCALE_GROUP, 1)
    codes = scales.new_empty(scales.shape).copy_(scales).view(torch.uint8)
    if rows.dtype != torch.uint8:
        return rows.float() * (codes.int() << 23).view(torch.float32).repeat_interleave(32, 1)
    values = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=rows.device)
    pairs = torch.stack([rows & 15, rows >> 4], -1).flatten(1)
    return values[pairs.int()] * (codes.view(torch.float8_e4m3fn).float() / GLOBAL_SCALE).repeat_interleave(16, 1)

"""The FP8 cast in torch operations, bit for bit that of src/core/fp8_scale.hpp but for the sign of NaN."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_GROUP = 128
_LARGEST = 448.0
_SMALLEST_AMAX = 1e-4
_NAN = 0x7F


def with_one_nan(rows: Tensor) -> Tensor:
    """The bytes of E4M3 rows, without the sign of NaN, which differs between devices."""
    raw = rows.view(torch.uint8)
    return raw.masked_fill(raw == 0x80 | _NAN, _NAN)


def cast(x: Tensor, scale_format: str) -> tuple[Tensor, Tensor]:
    """The rows and their scales."""
    hidden = x.shape[1]
    groups = torch.unflatten(pad(x.float(), (0, -hidden % _GROUP)), 1, (-1, _GROUP))
    amax = groups.abs().nan_to_num_(nan=0.0, posinf=torch.inf).amax(-1).clamp_(min=_SMALLEST_AMAX)
    # Tensors on both sides, because torch may divide by a number through its reciprocal.
    largest = torch.full_like(amax, _LARGEST)
    scales, factors = amax * (torch.ones_like(amax) / largest), largest / amax
    if scale_format != "float":
        exponents = (((scales.view(torch.int32) - 1) >> 23) + 1).clamp_(max=253)
        scales, factors = (exponents << 23).view(torch.float32), ((254 - exponents) << 23).view(torch.float32)
        if scale_format == "ue8m0":
            scales = pad(exponents, (0, -exponents.shape[1] % 4)).to(torch.uint8).contiguous().view(torch.int32)
    scaled = (groups * factors[..., None]).clamp_(-_LARGEST, _LARGEST)
    return scaled.flatten(1)[:, :hidden].to(torch.float8_e4m3fn), scales

"""The casts in torch operations, bit for bit those of src/core/formats.hpp but for the sign of NaN."""

import torch
from torch import Tensor
from torch.nn.functional import pad

FP8_GROUP = 128
_LARGEST = 448.0
_SMALLEST_AMAX = 1e-4
_NAN = 0x7F
_UE8M0_NAN = 0xFF
_FLOAT = torch.finfo(torch.float32)
_TILE_ROWS = 128


def with_one_nan(rows: Tensor) -> Tensor:
    """The bytes of E4M3 rows, without the sign of NaN, which differs between devices."""
    raw = rows.view(torch.uint8)
    return raw.masked_fill(raw == 0x80 | _NAN, _NAN)


def untiled(scales: Tensor) -> Tensor:
    """Tiled scales with a row for each row."""
    *slabs, rows, words = scales.shape
    return scales.view(*slabs, rows // _TILE_ROWS, words, 32, 4).transpose(-1, -3).reshape(scales.shape)


def to_fp8(x: Tensor, scale_format: str) -> tuple[Tensor, Tensor]:
    """The rows and their scales, as the other casts also give."""
    groups = _groups(x, FP8_GROUP)
    amax = _largest_number(groups).clamp_(min=_SMALLEST_AMAX)
    if scale_format == "float":
        return _to_e4m3(groups, _divide(_LARGEST, amax), x.shape[1]), _over(amax, _LARGEST)
    rows, exponents = _with_powers_of_two(groups, amax, x.shape[1])
    return rows, _packed(exponents) if scale_format == "ue8m0" else (exponents << 23).view(torch.float32)


def to_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = _groups(x, 32)
    rows, exponents = _with_powers_of_two(groups, _largest_number(groups), x.shape[1])
    return rows, _packed(exponents)


def to_nvfp4(x: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    groups = _groups(x, 16)
    overall = groups.new_ones(1) if global_scale is None else global_scale.detach().reshape(1)
    overall = overall.where((overall >= _FLOAT.tiny) & (overall <= _FLOAT.max), torch.nan)
    scales = (overall * _over(groups.abs().amax(-1), 6)).clamp_(max=_LARGEST).to(torch.float8_e4m3fn)
    factors = (overall / scales.float()).clamp_(max=_FLOAT.max).where(scales.float() > 0, 0)
    return _to_e2m1(groups, factors, x.shape[1]), _packed(with_one_nan(scales))


def to_nvfp4_with_ue8m0(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = _groups(x, 16)
    amax = groups.abs().amax(-1)
    exponents = _exponents_above(_over(amax, 6))
    factors = _reciprocals(exponents).masked_fill_(amax.isnan(), 0)
    return _to_e2m1(groups, factors, x.shape[1]), _packed(exponents.masked_fill_(amax.isnan(), _UE8M0_NAN))


def _groups(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(pad(x.float(), (0, -x.shape[1] % size)), 1, (-1, size))


def _largest_number(groups: Tensor) -> Tensor:
    return groups.abs().nan_to_num_(nan=0.0, posinf=torch.inf).amax(-1)


def _divide(number: float, by: Tensor) -> Tensor:
    """With tensors on both sides, because torch may divide through a reciprocal."""
    return torch.full_like(by, number) / by


def _over(amax: Tensor, largest: float) -> Tensor:
    """Through the reciprocal, as the kernels do."""
    return amax * _divide(1, torch.full_like(amax, largest))


def _with_powers_of_two(groups: Tensor, amax: Tensor, hidden: int) -> tuple[Tensor, Tensor]:
    """The rows, and the biased exponents of their scales."""
    exponents = _exponents_above(_over(amax, _LARGEST))
    return _to_e4m3(groups, _reciprocals(exponents), hidden), exponents


def _exponents_above(sizes: Tensor) -> Tensor:
    return (((sizes.view(torch.int32) - 1) >> 23) + 1).clamp_(1, 253)


def _reciprocals(exponents: Tensor) -> Tensor:
    return ((254 - exponents) << 23).view(torch.float32)


def _to_e2m1(groups: Tensor, factors: Tensor, hidden: int) -> Tensor:
    sizes = groups.abs() * factors[..., None]
    codes = (2 * sizes).round().minimum(sizes.round() + 2).minimum((sizes / 2).round() + 4).clamp_(max=7)
    codes = (codes + 8 * groups.signbit()).where(factors[..., None] > 0, 0).to(torch.uint8).flatten(1)[:, :hidden]
    return codes[:, ::2] | codes[:, 1::2] << 4


def _to_e4m3(groups: Tensor, factors: Tensor, hidden: int) -> Tensor:
    scaled = (groups * factors[..., None]).clamp_(-_LARGEST, _LARGEST)
    return scaled.flatten(1)[:, :hidden].to(torch.float8_e4m3fn)


def _packed(codes: Tensor) -> Tensor:
    return pad(codes, (0, -codes.shape[1] % 4)).to(torch.uint8).contiguous().view(torch.int32)

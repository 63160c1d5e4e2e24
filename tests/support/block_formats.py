"""MXFP8, NVFP4, tiled scales and the rows of an FP8 combine, from the documented rules alone."""

import torch
from torch.nn.functional import pad

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
E4M3_NAN = 127
UE8M0_NAN = 255
POWERS = torch.tensor([2.0**exponent for exponent in range(-126, 127)], dtype=torch.float64)
GROUPS = {"mxfp8": 32, "nvfp4": 16, "nvfp4_ue8m0": 16}


def options(name):
    """What asks a dispatch for one of GROUPS."""
    return {"quantize": "nvfp4", "scale_format": "ue8m0"} if name == "nvfp4_ue8m0" else {"quantize": name}


def nearest(table, sizes):
    """The index of the closest entry, or of the even one of two."""
    sizes = sizes.double().nan_to_num(0).clamp(max=table[-1]).contiguous()
    below = (torch.searchsorted(table, sizes, right=True) - 1).clamp(max=len(table) - 2)
    middle = (table[below] + table[below + 1]) / 2
    return below + ((sizes > middle) | ((sizes == middle) & (below % 2 == 1)))


def _by_group(x, size):
    return pad(x.float(), (0, -x.shape[1] % size)).view(len(x), -(-x.shape[1] // size), size)


def _as_words(codes):
    padded = pad(codes, (0, -codes.shape[1] % 4))
    return padded.to(torch.uint8).flatten().view(torch.int32).view(len(codes), padded.shape[1] // 4)


def _as_pairs(codes, hidden):
    codes = codes.flatten(1)[:, :hidden]
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def _power_above(wanted):
    return torch.searchsorted(POWERS, wanted.double()).clamp(max=len(POWERS) - 1)


def _to_e4m3(x, size, floor):
    """The codes by group, and the index in POWERS of each group's scale."""
    groups = _by_group(x, size)
    wanted = torch.where(groups.isnan(), 0, groups.abs()).amax(-1).clamp(min=floor) * torch.tensor(1 / 448)
    chosen = _power_above(wanted)
    codes = nearest(E4M3, groups.abs() / POWERS[chosen, None]) + 128 * groups.signbit()
    return torch.where(groups.isnan(), E4M3_NAN, codes).to(torch.uint8).view(torch.float8_e4m3fn), chosen


def cast_mxfp8(x):
    values, chosen = _to_e4m3(x, GROUPS["mxfp8"], 0)
    return values.flatten(1)[:, : x.shape[1]].contiguous(), _as_words(chosen + 1)


def through_fp8(x):
    """float64: what an FP8 combine makes of the rows that it sends."""
    values, chosen = _to_e4m3(x, 128, 1e-4)
    return (values.double() * POWERS[chosen, None]).flatten(1)[:, : x.shape[1]]


def cast_nvfp4(x, global_scale=None):
    overall = torch.tensor(1.0 if global_scale is None else global_scale)
    groups = _by_group(x, GROUPS["nvfp4"])
    spoilt = groups.isnan().any(-1) | (not 2.0**-126 <= overall < torch.inf)
    scales = nearest(E4M3, overall * (groups.abs().amax(-1) * torch.tensor(1 / 6)))
    factors = (overall.expand(scales.shape) / E4M3[scales].float()).clamp(max=torch.finfo().max)
    codes = nearest(E2M1, groups.abs() * factors[..., None]) + 8 * groups.signbit()
    codes[spoilt | (scales == 0)] = 0
    return _as_pairs(codes, x.shape[1]), _as_words(torch.where(spoilt, E4M3_NAN, scales))


def cast_nvfp4_ue8m0(x):
    groups = _by_group(x, GROUPS["nvfp4_ue8m0"])
    spoilt = groups.isnan().any(-1)
    chosen = _power_above(groups.abs().amax(-1) * torch.tensor(1 / 6))
    codes = nearest(E2M1, groups.abs() / POWERS[chosen, None]) + 8 * groups.signbit()
    codes[spoilt] = 0
    return _as_pairs(codes, x.shape[1]), _as_words(torch.where(spoilt, UE8M0_NAN, chosen + 1))


def cast(x, name, global_scale=None):
    """The rows and their scales."""
    if name == "nvfp4":
        return cast_nvfp4(x, global_scale)
    return cast_mxfp8(x) if name == "mxfp8" else cast_nvfp4_ue8m0(x)


def from_tiles(scales, rows):
    """The scales of the first `rows` rows, of each slab if there are any."""
    words = scales.shape[-1]
    row, word = torch.arange(rows)[:, None], torch.arange(words)
    place = (row // 128 * words + word) * 128 + row % 32 * 4 + row % 128 // 32
    return scales.flatten(-2)[..., place.to(scales.device)]

"""NVFP4 rows as FlashInfer's masked grouped product takes them, with the experts in the last dimension."""

from typing import Any

import torch
from torch import Tensor


def options(global_scale: Tensor | None, ue8m0: bool) -> dict[str, Any]:
    """A token is cast once for all its experts, so of a scale for each expert only the first counts."""
    if ue8m0:
        return {"quantize": "nvfp4", "scale_format": "ue8m0", "tiled_scales": True}
    if isinstance(global_scale, Tensor) and global_scale.numel() > 1:
        global_scale = global_scale.flatten()[:1]
    return {"quantize": "nvfp4", "global_scale": global_scale, "tiled_scales": True}


def views(rows: Tensor, scales: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Of a batch's slabs: [rows, hidden / 2, experts], and [32, 4, rows / 128, 4, hidden / 64, experts]."""
    experts, padded_rows, words = scales.shape
    tiles = scales.view(torch.int8 if ue8m0 else torch.float8_e4m3fn).view(experts, padded_rows // 128, words, 32, 4, 4)
    return rows.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)

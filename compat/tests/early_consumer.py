"""A kernel that may start before its predecessor in the stream has finished. Importing this needs Triton."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait


@triton.jit
def _copy_backwards(source, target, rows, width, block: tl.constexpr):
    gdc_wait()
    row = rows - 1 - tl.program_id(0)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        offsets, inside = row * width + columns, columns < width
        tl.store(target + offsets, tl.load(source + offsets, mask=inside), mask=inside)


def copy_last_row_first(x):
    copy = torch.empty_like(x)
    _copy_backwards[(len(x),)](x, copy, *x.shape, block=1024, launch_pdl=True)
    return copy

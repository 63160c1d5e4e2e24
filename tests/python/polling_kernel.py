"""The GPU's consumer in test_dispatch_signals.py. Importing this needs Triton."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["goal", "x_stride", "scale_stride", "rows"])
def look_when_signalled(
    signals, goal, counts, offsets, x, x_stride, scales, scale_stride, weights, rows, seen_rows, seen_experts
):
    """A program to each expert. All are int32; `x` and `scales` have a word per row."""
    expert = tl.program_id(0)
    signal = tl.atomic_add(signals + expert, 0, sem="acquire", scope="gpu")
    polls = 0
    while (signal < goal) & (polls < 4_000_000):
        signal = tl.atomic_add(signals + expert, 0, sem="acquire", scope="gpu")
        polls += 1
    count = tl.load(counts + expert)
    offset = tl.load(offsets + expert)
    for first in range(0, tl.minimum(count, rows), 512):
        index = first + tl.arange(0, 512)
        row = offset + index
        inside = (index < count) & (row >= 0) & (row < rows)
        last_word = tl.load(x + row * x_stride, mask=inside)
        last_scale = tl.load(scales + row * scale_stride, mask=inside)
        weight = tl.load(weights + row, mask=inside)
        tl.store(seen_rows + 3 * row, last_word, mask=inside)
        tl.store(seen_rows + 3 * row + 1, last_scale, mask=inside)
        tl.store(seen_rows + 3 * row + 2, weight, mask=inside)
    tl.store(seen_experts + 3 * expert, signal)
    tl.store(seen_experts + 3 * expert + 1, count)
    tl.store(seen_experts + 3 * expert + 2, offset)

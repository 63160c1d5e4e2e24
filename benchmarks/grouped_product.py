"""A persistent grouped matrix product that can wait for a dispatch's signals, and raise a combine's. Needs Triton."""
# Triton has no type information.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

import expertway

TILE = 128  # Rows and columns.
DEPTH = 64
MOST_POLLS = 1 << 22  # A few seconds.


@triton.jit
def _reaches(counter, goal, most_polls):
    # Makes the expert's rows, count and offset readable. Partner: the dispatch's release.
    seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
    polls = 0
    while (seen < goal) & (polls < most_polls):
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        polls += 1
    return seen >= goal


@triton.jit(do_not_specialize=["experts", "goal", "blocks", "most_polls"])
def _multiply(
    x,
    matrices,
    y,
    counts,
    offsets,
    experts,
    arrived,
    goal,
    finished,
    blocks,
    most_polls,
    hidden: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
):
    """A `goal` of zero waits for nothing, and zero `blocks` signal nothing. Programs take the tiles in turn."""
    across: tl.constexpr = hidden // size
    programs = tl.num_programs(0)
    next_tile = tl.program_id(0)
    for expert in range(experts):
        present = goal == 0
        if goal > 0:
            present = _reaches(arrived + expert, goal, most_polls)
        # An expert that never came is left out, which fails the check or the combine.
        count = tl.where(present, tl.load(counts + expert), 0)
        offset = tl.load(offsets + expert)
        tiles = tl.cdiv(count, size) * across
        for tile in range(next_tile, tiles, programs):
            rows = tile // across * size + tl.arange(0, size)
            columns = tile % across * size + tl.arange(0, size)
            inside = (rows < count)[:, None]
            starts = (offset + rows).to(tl.int64)[:, None] * hidden
            left = x + starts + tl.arange(0, depth)[None, :]
            right = matrices + (expert * hidden + columns).to(tl.int64)[None, :] * hidden + tl.arange(0, depth)[:, None]
            total = tl.zeros((size, size), tl.float32)
            for first in range(0, hidden, depth):
                total = tl.dot(tl.load(left + first, mask=inside, other=0.0), tl.load(right + first), total)
            tl.store(y + starts + columns[None, :], total.to(y.dtype.element_ty), mask=inside)
            if blocks > 0:
                tl.debug_barrier()
                # Publishes the whole program's stores. Partner: the combine's acquire.
                tl.atomic_add(finished + expert * blocks + tile // across, 1, sem="release", scope="gpu")
        next_tile += tl.cdiv(tl.maximum(tiles - next_tile, 0), programs) * programs - tiles


def multiply(
    x: Tensor,
    counts: Tensor,
    offsets: Tensor,
    matrices: Tensor,
    y: Tensor,
    sms: int,
    arrived: Tensor | None = None,
    finished: Tensor | None = None,
) -> None:
    """Each expert's rows of `y` become those of `x` times its matrix, transposed. One compiled kernel serves all cases.

    It waits for `arrived` [experts] to reach `SIGNAL_STEP`. `finished` [experts, blocks] counts the tiles of each block
    of `TILE` rows, of which there are `hidden // TILE`.
    """
    waiting = (counts, 0) if arrived is None else (arrived, expertway.SIGNAL_STEP)
    signalling = (counts, 0) if finished is None else (finished, finished.shape[1])
    operands = (x, matrices, y, counts, offsets, len(matrices))
    _multiply[(sms,)](*operands, *waiting, *signalling, MOST_POLLS, x.shape[1], TILE, DEPTH, num_warps=8, num_stages=4)

"""The reference and the comparison, against cases worked out on paper."""

import pytest
import torch

from support import reference
from support.compare import assert_same

IDS = [torch.tensor([[1, 0], [1, 1]]), torch.tensor([[4, 0], [-1, 3]])]


@pytest.mark.parametrize(
    ("layout", "alignment", "row", "offsets", "rows"),
    [
        ("grouped", 1, [0, 1, 2, 3, 4], [0, 2, 5, 5], 5),
        ("grouped", 4, [0, 1, 4, 5, 6], [0, 4, 8, 8], 8),
        ("slabs", 1, [0, 1, 3, 4, 5], [0, 3, 6, 9], 3),
        ("compact", 1, [0, 2, 0, 1, 1], [0, 2, 5, 5], 3),
    ],
)
def test_placement(layout, alignment, row, offsets, rows):
    placed = reference.place(IDS, 5, 0, layout, alignment)
    assert placed.token.tolist() == [0, 2, 0, 1, 1]
    assert placed.column.tolist() == [1, 1, 0, 0, 1]
    assert (placed.row.tolist(), placed.offsets.tolist(), placed.rows) == (row, offsets, rows)


def test_fma_rounds_once():
    # The product is just short of half a step of the addend. Rounded to float64 first, it would become a tie.
    a, b, c = torch.tensor([1 + 2**-23]), torch.tensor([1 - 2**-23]), torch.tensor([2.0**24 + 2])
    assert reference.fma(a, b, c).item() == 2**24 + 2


@pytest.mark.parametrize(("order", "expected"), [("by_rank", 0.0), ("by_column", 1.0), ("at_home", 1.0)])
def test_sum_order(order, expected):
    rows, owner = torch.tensor([[[2.0**24], [-(2.0**24)], [1.0]]]), torch.tensor([[1, 2, 0]])
    assert reference.combine(rows, owner, order=order).item() == expected


def test_fp8_cast():
    x = torch.zeros(1, 130)
    x[0, 0], x[0, 1], x[0, 129] = 896, 2, 449
    rows, scales = reference.cast_fp8(x, "ue8m0")
    assert rows.float()[0, [0, 1, 129]].tolist() == [448, 1, 224]
    assert scales.tolist() == [[0x8080]]


def test_a_difference_is_located():
    actual = torch.zeros(4, 3)
    actual[3, 1] = -0.0
    with pytest.raises(AssertionError, match=r"x\[3, 1\] is -0.0; expected 0.0"):
        assert_same("x", actual, torch.zeros(2, 3), torch.tensor([0, 3]))

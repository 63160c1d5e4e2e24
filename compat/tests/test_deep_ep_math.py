"""`deep_ep.utils.math`."""

import pytest
import torch

from deep_ep.utils import math
from support import reference
from support.peers import numbers


def test_arithmetic():
    assert [math.align(n, 3) for n in (0, 1, 3, 4)] == [0, 3, 3, 6]
    assert [math.ceil_div(n, 3) for n in (0, 1, 3, 4)] == [0, 1, 1, 2]
    assert (math.safe_div(0, 0), math.safe_div(1, 4)) == (0, 0.25)
    with pytest.raises(ZeroDivisionError):
        math.safe_div(1, 0)
    assert math.count_bytes(torch.zeros(3), None, [(torch.zeros(5).bfloat16(), None)]) == 22
    assert math.calc_diff(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 1.0])) == pytest.approx(4 / 18)


@pytest.mark.parametrize("shape", [(5, 512), (3, 200), (0, 128)], ids=str)
def test_fp8_rows_come_back_within_half_a_step(shape):
    x = numbers(shape, torch.bfloat16, 1) * torch.logspace(-2, 2, shape[1]).bfloat16()
    rows, scales = math.per_token_cast_to_fp8(x)
    assert (rows.dtype, rows.shape, scales.shape) == (torch.float8_e4m3fn, shape, (shape[0], -(-shape[1] // 128)))
    torch.testing.assert_close(math.per_token_cast_back(rows, scales), x, rtol=0.07, atol=1e-3)


def test_packed_scales_are_read_in_the_order_of_a_dispatch():
    x = numbers((4, 640), torch.bfloat16, 2) * torch.logspace(-2, 2, 640).bfloat16()
    torch.testing.assert_close(math.per_token_cast_back(*reference.cast_fp8(x, "ue8m0")), x, rtol=0.07, atol=3e-3)

"""Bit-for-bit comparison that says where the first difference is."""

import torch

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    """The same memory as integers, which every operator supports and which tell -0 from 0."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def assert_same(name, actual, expected, rows=None):
    """`rows` lists the rows of `actual` that `expected` describes. Any NaN equals any other."""
    assert actual is not None, f"{name} is missing"
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}; expected {expected.dtype}"
    got, want = bits(actual).cpu(), bits(expected).cpu()
    if rows is not None:
        got = got[rows]
    assert got.shape == want.shape, f"{name} has shape {list(got.shape)}; expected {list(want.shape)}"
    if torch.equal(got, want):
        return
    wrong = got != want
    got, want = got.view(actual.dtype), want.view(actual.dtype)
    if actual.is_floating_point():
        wrong &= ~(got.float().isnan() & want.float().isnan())
    if not wrong.any():
        return
    first = [int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)]
    wrong_rows = wrong.reshape(len(wrong), -1).any(1).nonzero().flatten()
    shown = (wrong_rows if rows is None else rows[wrong_rows]).tolist()
    raise AssertionError(
        f"{name}{[shown[0], *first[1:]]} is {got[tuple(first)].item()!r}; expected {want[tuple(first)].item()!r}. "
        f"{int(wrong.sum())} of {list(wrong.shape)} values differ, in {len(shown)} rows starting with {shown[:8]}"
    )

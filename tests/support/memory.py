"""Tensors placed so that a wrong address shows. They are built on the CPU, so no kernel runs beside a waiting one."""

import torch

from support.compare import bits

GUARD_BYTES = 1024
PATTERN = 0x7B  # A huge number in every type.


def patterned(shape, dtype):
    return torch.full((torch.Size(shape).numel() * dtype.itemsize,), PATTERN, dtype=torch.uint8).view(dtype).view(shape)


class Guarded:
    """An output between two guards, itself prefilled with their pattern."""

    def __init__(self, shape, dtype, device):
        size = torch.Size(shape).numel() * dtype.itemsize
        self._bytes = patterned([size + 2 * GUARD_BYTES], torch.uint8).to(device)
        self.tensor = self._bytes[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def check(self, name):
        for side, guard in (("before", self._bytes[:GUARD_BYTES]), ("after", self._bytes[-GUARD_BYTES:])):
            damaged = (guard.cpu() != PATTERN).nonzero().flatten().tolist()
            assert not damaged, f"bytes {damaged[0]} to {damaged[-1]} of the guard {side} {name} were overwritten"


def scattered(tensor, device, style):
    """The same values with other strides, starting one element past an aligned address.

    The styles are 0 (padded rows), 1 (every other element) and 2 (the last two dimensions transposed).
    """
    if tensor.dim() == 1 or style % 3 == 1:
        room, view = [*tensor.shape[:-1], 2 * tensor.shape[-1] + 1], lambda whole: whole[..., 1::2]
    elif style % 3 == 0:
        room, view = [*tensor.shape[:-1], tensor.shape[-1] + 3], lambda whole: whole[..., 1:-2]
    else:
        room, view = [*tensor.mT.shape[:-1], tensor.shape[-2] + 1], lambda whole: whole[..., 1:].mT
    whole = patterned(room, tensor.dtype)
    bits(view(whole)).copy_(bits(tensor))
    return view(whole.to(device))

"""Exact checksums of rows of any type and strides."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Elements worked on at once. The temporaries then stay in a CPU's cache, and are a small part of a GPU's memory.
_BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which every operator supports and which compare exactly."""
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])


@functools.lru_cache(maxsize=64)
def _multipliers(words: int, device: torch.device) -> Tensor:
    """Odd, so that any change to one word changes the sum; and unrelated, so that changes hardly ever cancel."""
    generator = torch.Generator().manual_seed(words)
    return (torch.randint(-(2**62), 2**62, (words,), generator=generator, device="cpu") * 2 + 1).to(device)


def checksums(rows: Tensor) -> Tensor:
    """int64 [rows]: the words of each row times their multipliers, summed modulo 2^64."""
    words = bits(rows)
    row_bytes = rows.shape[1] * rows.element_size()
    if rows.element_size() < 4 and row_bytes % 4 == 0 and rows.numel():
        words = words.flatten().view(torch.int32).view(len(rows), -1)
    return (words * _multipliers(words.shape[1], rows.device)).sum(1)


def of_rows(tensor: Tensor, rows: Tensor, measure: Callable[[Tensor], Tensor] = checksums) -> Tensor:
    """`measure` of the listed rows, copied out a block at a time. Slabs are counted end to end."""
    results = []
    for block in torch.split(rows, max(_BLOCK_ELEMENTS[tensor.device.type] // max(tensor.shape[-1], 1), 1)):
        if tensor.dim() == 3:
            copy = bits(tensor)[block // tensor.shape[1], block % tensor.shape[1]]
        else:
            copy = bits(tensor).index_select(0, block)
        results.append(measure(copy.view(tensor.dtype)))
    return torch.cat(results)

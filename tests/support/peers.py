"""For tests of pipelines, tables, collectives and replicas. Any rank can work out any other's data."""

import torch

from support.pool import GPU_SMS, TIMEOUT


def options_of(rank, /, **options):
    """A short timeout, and several channels even on the CPU."""
    return {"device": rank.device, "timeout": TIMEOUT, "sms": GPU_SMS if rank.device.type == "cuda" else 2, **options}


def seeded(*seed):
    return torch.Generator().manual_seed(hash(seed) % 2**63)


def noise(count, *seed):
    """Bytes."""
    return torch.randint(256, (count,), dtype=torch.uint8, generator=seeded(*seed))


def numbers(shape, dtype, *seed):
    return torch.randn(shape, generator=seeded(*seed)).to(dtype)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = (tensor.cpu().reshape(-1).contiguous().view(torch.uint8) for tensor in (found, expected))
    assert torch.equal(found, expected), f"the first wrong byte is {(found != expected).nonzero()[0].item()}"

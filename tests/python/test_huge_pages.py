"""Which of the CPU's new outputs ask for huge pages."""

import re
from pathlib import Path

import pytest
import torch

import expertway
from expertway.launch import LocalRanks

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists() or "VmFlags" not in Path("/proc/self/smaps").read_text(),
    reason="this kernel has no transparent huge pages, or does not show them",
)


def asks_for_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    areas = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE
    )
    (flags,) = (flags for first, end, flags in areas if int(first, 16) <= middle < int(end, 16))
    return "hg" in flags.split()


def use_large_outputs(rank):
    x, ids = torch.randn(2100, 4096), torch.zeros((2100, 1), dtype=torch.int64)
    with expertway.Exchange(rank.group, experts=2, device="cpu") as exchange:
        slabs = exchange.dispatch(x, ids, layout="slabs", max_tokens=len(x))
        batch = exchange.dispatch(x, ids)
        out = exchange.combine(batch.x, batch)
    assert torch.equal(out, x)
    # An allocator may ask by itself, and then does so for the input too.
    return [asks_for_huge_pages(each) for each in (batch.x, out)], asks_for_huge_pages(slabs.x) == asks_for_huge_pages(
        x
    )


def test_only_outputs_that_are_written_throughout_do():
    with LocalRanks(1) as ranks:  # A new process, whose heap has had no advice.
        assert ranks.run(use_large_outputs) == [([True, True], True)]

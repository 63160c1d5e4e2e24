"""Statistics for a program that creates only a buffer."""

import pytest
import torch
from trips import v2_buffer

import expertway


def count_tokens(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXPERTWAY_STATISTICS", "1")
        buffer = v2_buffer(rank)
    ids = torch.tensor([[0, 3]] * 5)
    buffer.dispatch(torch.ones(5, 256, dtype=torch.bfloat16), ids, num_experts=4)
    return expertway.statistics.gather(buffer.runtime.exchange, buffer.group).expert_tokens


def test_the_variable_turns_them_on(cpu_pool):
    assert cpu_pool.run(2, count_tokens) == [[10, 0, 0, 10]] * 2

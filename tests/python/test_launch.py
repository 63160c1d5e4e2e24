"""The launcher of local ranks. It does the same on every device, apart from MPS, for which a mock stands in."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from expertway.launch import LocalRanks, RankError, private_mps


def sum_of_ranks(rank, scale):
    total = torch.tensor(rank.rank * scale)
    dist.all_reduce(total, group=rank.group)
    return rank.rank, rank.size, total.item()


def raise_everywhere(rank):
    raise KeyError(f"from {rank.rank}")


def exit_or_sleep(rank):
    if rank.rank == 1:
        os._exit(3)
    time.sleep(60)


def test_functions_run_on_the_first_ranks_and_survive_errors():
    with LocalRanks(3) as ranks:
        assert ranks.run(sum_of_ranks, 2) == [(0, 3, 6), (1, 3, 6), (2, 3, 6)]
        with pytest.raises(RankError) as caught:
            ranks.run(raise_everywhere)
        assert all(f"KeyError: 'from {rank}'" in str(caught.value) for rank in range(3))
        assert ranks.run(sum_of_ranks, scale=5, ranks=2) == [(0, 2, 5), (1, 2, 5)]
        with pytest.raises(ValueError, match="ranks is 4"):
            ranks.run(sum_of_ranks, 1, ranks=4)
    assert ranks.closed


def test_dead_and_stuck_ranks_are_reported():
    ranks = LocalRanks(2, grace=0.1)
    with pytest.raises(RankError, match=r"(?s)rank 1 of 2 died with exit code 3.*rank 0 of 2 did not finish"):
        ranks.run(exit_or_sleep)
    assert ranks.closed


def test_a_rank_past_its_deadline_shows_where_it_was():
    with LocalRanks(1) as ranks, pytest.raises(RankError, match=r"(?s)did not finish.*in exit_or_sleep"):
        ranks.run(exit_or_sleep, timeout=2)


def test_the_mps_daemon_is_private_and_stopped_after_an_error(tmp_path, monkeypatch):
    control, log = tmp_path / "nvidia-cuda-mps-control", tmp_path / "log"
    control.write_text(f'#!/bin/sh\necho "${{1:-$(cat)}} $CUDA_MPS_PIPE_DIRECTORY" >> "{log}"\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(KeyError), private_mps() as environment:
        raise KeyError
    pipes = environment["CUDA_MPS_PIPE_DIRECTORY"]
    assert log.read_text().splitlines() == [f"-d {pipes}", f"quit {pipes}"]
    assert not Path(pipes).exists()

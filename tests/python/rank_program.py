"""A rank for test_programs.py to start with a launcher. It leaves without closing its exchange."""

import sys

import torch

import expertway
from expertway.launch import Rank
from support.trial import run_trips
from support.trip import Trip

if __name__ == "__main__":
    group = None
    if sys.argv[1] == "mpi":
        from mpi4py import MPI

        group = MPI.COMM_WORLD
    exchange = expertway.Exchange(group, device="cpu", timeout=30)
    run_trips(Rank(group, exchange.rank, exchange.size, torch.device("cpu")), Trip(), exchange=exchange)
    sys.stdout.write(f"rank {exchange.rank} of {exchange.size} is correct\n")

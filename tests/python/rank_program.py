"""A rank for a test to start as a program. It leaves without closing its exchange.

The arguments are `alone`, `mpi`, or the layout of nodes that it should find, its rank and the address of a store.
"""

import sys

import torch
import torch.distributed as dist

import expertway
from expertway.launch import Rank
from support.cluster import Cluster
from support.trial import run_trips
from support.trip import Trip

if __name__ == "__main__":
    group = None
    if sys.argv[1] == "mpi":
        from mpi4py import MPI

        group = MPI.COMM_WORLD
    elif sys.argv[1] != "alone":
        layout, rank, store = sys.argv[1:]
        dist.init_process_group("gloo", store, rank=int(rank), world_size=len(layout))
        Cluster(layout).expect()
        expertway.Exchange(device="cpu", window_bytes=1 << 20).close()  # What is said once is not said again.
    exchange = expertway.Exchange(group, device="cpu", timeout=30)
    trips = Trip(), Trip(tokens=700, hidden=1024, weights="late")
    run_trips(Rank(group, exchange.rank, exchange.size, torch.device("cpu")), *trips, exchange=exchange)
    link = f" over {exchange.transport.nics[0]}" if exchange.transport else ""
    sys.stdout.write(f"rank {exchange.rank} of {exchange.size} is correct{link}\n")

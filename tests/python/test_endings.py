"""Interrupted calls, and programs that end unevenly."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import expertway
from support.cluster import ONE_NODE, Cluster, needs_network
from support.pool import DEADLINE, new_exchange
from support.trial import Trial, run_trips
from support.trip import Trip

CLUSTERS = pytest.mark.parametrize("where", [ONE_NODE, Cluster("aab")], ids=["one node", "two nodes"])


def signal_soon(number):
    threading.Timer(0.2, os.kill, (os.getpid(), number)).start()


def press_ctrl_c(rank, sms, max_tokens):
    """Rank 1 never calls, and the timeout is longer than the test may take."""
    trial = Trial(rank, Trip(max_tokens=max_tokens))

    def dispatch():
        trial.dispatch(exchange)
        exchange.synchronize()

    with new_exchange(rank, timeout=10 * DEADLINE, sms=sms, window_bytes=2 << 20) as exchange:
        if rank.rank == 0:
            before = signal.signal(signal.SIGINT, signal.default_int_handler)
            signal_soon(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                dispatch()
            signal.signal(signal.SIGINT, before)
        if rank.rank != 1:
            with pytest.raises(expertway.CallInterruptedError, match=r"on rank 0\b.*interrupted"):
                dispatch()
        dist.barrier(rank.group)
    run_trips(rank, Trip())


@CLUSTERS
@pytest.mark.parametrize(("sms", "max_tokens"), [(1, None), (3, 16)])
def test_ctrl_c_ends_a_wait_on_every_rank(node_pool, where, sms, max_tokens):
    node_pool.across(where).run(3, press_ctrl_c, sms, max_tokens)


def handle_a_signal_while_waiting(rank):
    """Rank 1 calls only once rank 0's handler has run, which it must do inside its call."""
    with new_exchange(rank, timeout=DEADLINE / 2) as exchange:

        def handle(*_):
            with pytest.raises(expertway.InvalidArgumentError, match="signal handler"):
                exchange.barrier()
            dist.barrier(rank.group)

        if rank.rank == 0:
            before = signal.signal(signal.SIGALRM, handle)
            signal_soon(signal.SIGALRM)
        else:
            dist.barrier(rank.group)
        run_trips(rank, Trip(), exchange=exchange)
    if rank.rank == 0:
        signal.signal(signal.SIGALRM, before)


def test_a_handler_that_raises_nothing_lets_the_call_go_on(node_pool):
    node_pool.run(2, handle_a_signal_while_waiting)


def free_gpu_bytes(rank):
    return torch.cuda.mem_get_info()[0] if rank.device.type == "cuda" else 0


def create_and_close(rank, cycles):
    def held():
        mapped = len(re.findall("memfd:expertway", Path("/proc/self/maps").read_text()))
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mapped

    for cycle in range(cycles):
        with new_exchange(rank, window_bytes=2 << 20, network_bytes=2 << 20, sms=2) as exchange:
            if cycle % 50 == 0:
                run_trips(rank, Trip(seed=cycle), exchange=exchange)
            exchange.barrier()
        if cycle == 0:
            early, free = held(), free_gpu_bytes(rank)
    assert free - free_gpu_bytes(rank) < cycles << 20, "a leak would be 2 MiB or more in each cycle"
    return early, held()


@pytest.mark.parametrize(("where", "cycles"), [(ONE_NODE, 1000), (Cluster(2), 100)], ids=["one node", "two nodes"])
def test_closing_leaves_no_descriptor_thread_or_memory(node_pool, where, cycles):
    for early, late in node_pool.across(where).run(2, create_and_close, cycles, deadline=10 * DEADLINE):
        assert all(after <= before for before, after in zip(early, late, strict=True))


UNEVEN = """
import os, sys, torch, torch.distributed as dist, expertway
from expertway.launch import use_device
rank, store, ending = int(sys.argv[1]), sys.argv[2], sys.argv[3]
device = use_device(sys.argv[4], rank)
dist.init_process_group("gloo", store, rank=rank, world_size=2)
exchange = expertway.Exchange(experts=2, device=device, timeout=1000)
x = torch.randn(2000, 512, device=device)
batch = exchange.dispatch(x, torch.full((2000, 1), 1 - rank, device=device))
pending = exchange.send_combine(batch.x, batch)
assert torch.equal(pending.receive(), x)
if rank == 1:
    sys.stdin.read()
elif ending == "exception":
    raise LookupError("its own")
elif ending == "kill":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("nodes", ["aa", pytest.param("ab", marks=needs_network)])
@pytest.mark.parametrize(("ending", "status"), [("return", 0), ("exception", 1), ("kill", -9)])
def test_ranks_end_one_after_the_other_without_closing(node_pool, nodes, ending, status, tmp_path):
    shared_before = set(os.listdir("/dev/shm"))
    with ExitStack() as cleanup:
        ranks = []
        for rank, node in enumerate(nodes):
            environment = {"EXPERTWAY_NODE": node, "EXPERTWAY_PROVIDER": "tcp", "GLOO_SOCKET_IFNAME": "lo"}
            command = [
                sys.executable,
                "-c",
                UNEVEN,
                str(rank),
                (tmp_path / "store").as_uri(),
                ending,
                node_pool.device_type,
            ]
            pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=os.environ | environment, **pipes)))
            cleanup.callback(ranks[-1].kill)
        # Rank 1 is let go only when rank 0 has ended.
        errors = [each.communicate(timeout=120)[1] for each in ranks]
    assert [each.returncode for each in ranks] == [status, 0], errors
    assert ("LookupError: its own" in errors[0]) == (ending == "exception")
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_before if not name.startswith("sem.")]

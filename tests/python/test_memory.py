"""Shared memory: its size known in advance, the lack of it, and who can reach it."""

import os
import re
import resource
import socket
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

import expertway
from support.pool import DEADLINE, new_exchange
from support.trial import Trial, run_trips, verify_all
from support.trip import Trip
from support.windows import windows

OTHER_USER = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")


def test_the_window_for_a_large_deployment_is_small():
    """Room for every token at every expert would take gigabytes. The query needs no number of experts."""
    assert expertway.window_bytes_for(16, 1344, 2 * 7168, 8) < 400 << 20


def fill_the_promised_window(rank, size, trip):
    before, trial = windows(), Trial(rank, trip)
    with new_exchange(rank, experts=trip.experts, window_bytes=size) as exchange:
        arguments, options = trial.dispatch_arguments()
        dispatch = exchange.send_dispatch(*arguments, **options)
        trial.batch = dispatch.receive()
        combine = exchange.send_combine(trial.inputs["y"], trial.batch, **trial.combine_options())
        trial.out = combine.receive()
        verify_all(exchange, trial)
        if rank.device.type == "cpu":
            assert [end - start for start, end in windows() - before] == [rank.size * size]
    return exchange.window_bytes, dispatch.reads_input, combine.reads_input


@pytest.mark.parametrize("experts", [384, 448])
def test_the_size_known_in_advance_is_the_size_used(node_pool, experts):
    # The options that need the most room.
    trip = Trip(64, 7168, experts, topk=8, max_tokens=64, sum="at_home", values="owner", guarded=False)
    size = expertway.window_bytes_for(2, trip.max_tokens, 2 * trip.hidden, trip.topk)
    assert node_pool.run(2, fill_the_promised_window, size, trip) == [(size, False, False)] * 2


def kilobytes(path, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(path).read_text())[1])


def create_too_large(rank, size, match):
    before = windows()
    with pytest.raises(expertway.Error, match=match):
        new_exchange(rank, window_bytes=size)
    assert windows() <= before
    with new_exchange(rank, window_bytes=2 << 20) as exchange:
        run_trips(rank, Trip(), exchange=exchange)


def test_a_window_larger_than_the_free_memory_is_refused_on_all_ranks(cpu_pool):
    ranks, size = 8, 64 << 30
    if 1024 * kilobytes("/proc/meminfo", "MemTotal") > ranks * size:
        pytest.skip("this machine has room for the largest windows")
    cpu_pool.run(ranks, create_too_large, size, rf"need {size} bytes each, and \d+ are free")


def limit_one_rank(rank):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if rank.rank == 1:
        resource.setrlimit(
            resource.RLIMIT_AS, (1024 * kilobytes("/proc/self/status", "VmSize") + (200 << 20), limits[1])
        )
    try:
        create_too_large(rank, 128 << 20, rf"rank 1: .*{256 << 20} bytes")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_one_rank_without_room_fails_all_and_a_smaller_window_works(cpu_pool):
    cpu_pool.run(2, limit_one_rank)


def opens(path, user):
    command = ["sh", "-c", 'true < "$0"', path]
    done = subprocess.run(
        command, user=user, group=user, extra_groups=[], cwd="/", capture_output=True, timeout=DEADLINE
    )
    return done.returncode == 0


def open_the_window_as_another_user(rank):
    before = windows()
    with new_exchange(rank, window_bytes=2 << 20):
        ((start, end),) = windows() - before
        process = f"/proc/{os.getpid()}"
        paths = [f"{process}/mem", f"{process}/map_files/{start:x}-{end:x}", f"{process}/fd"]
        assert opens(f"{process}/status", OTHER_USER), "the other user's process can open nothing at all"
        assert os.readlink(paths[1]) == "/memfd:expertway (deleted)", "the window has a name in a file system"
        return [path for path in paths if opens(path, OTHER_USER)]


@needs_root
def test_another_user_cannot_open_a_window(cpu_pool):
    assert cpu_pool.run(2, open_the_window_as_another_user) == [[], []]


def own_listening_socket():
    """The address at which this process hands out the windows' descriptors, if it is doing so."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.socket(fileno=os.dup(number)) as each:
                    address = each.getsockname()
                    ours = isinstance(address, bytes) and address.startswith(b"\0expertway-")
                    if ours and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        return address
    return None


def ask_as_rank_1(address):
    """Returns a child that has asked. It ends with the number of messages that it got, or 2 if it could not ask."""
    asked, tell = os.pipe()
    if (child := os.fork()) == 0:
        status = 2
        try:
            os.setuid(OTHER_USER)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
                link.settimeout(DEADLINE / 4)
                link.connect(address)
                link.send(struct.pack("i", 1))
                os.close(tell)
                try:
                    status = int(bool(link.recv(4)))
                except ConnectionResetError:
                    status = 0
        finally:
            os._exit(status)
    os.close(tell)
    os.read(asked, 1)
    os.close(asked)
    return child


def create_beside_another_user(rank):
    """Rank 1 learns the address only from the gather, so the other user is first in the queue."""
    children, gather = [], dist.all_gather_object

    def ask_first(*arguments):
        if not children and (address := own_listening_socket()):
            children.append(ask_as_rank_1(address))
        gather(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather_object", ask_first)
        with new_exchange(rank, window_bytes=2 << 20) as exchange:
            run_trips(rank, Trip(), exchange=exchange)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


@needs_root
def test_another_user_is_not_given_a_window_at_creation(node_pool):
    assert node_pool.run(2, create_beside_another_user) == [[0], []]

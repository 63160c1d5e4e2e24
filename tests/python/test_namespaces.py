"""Two network namespaces joined by a veth pair: nodes and interfaces are found with no setting at all."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.cluster import needs_network

RANK_PROGRAM = Path(__file__).with_name("rank_program.py")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


@pytest.fixture
def namespaces():
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    names = [f"expertway-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this user cannot make a network namespace: {error.stderr.decode().strip()}")
            cleanup.callback(ip, "netns", "delete", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", name, "link", "set", interface, "up")
        yield names


@needs_network
def test_two_namespaces_of_two_ranks(namespaces, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EXPERTWAY_")}
    environment |= {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with ExitStack() as cleanup:
        ranks = []
        for rank in range(4):
            program = [sys.executable, RANK_PROGRAM, "aabb", str(rank), (tmp_path / "store").as_uri()]
            command = ["ip", "netns", "exec", namespaces[rank // 2], *program]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            cleanup.callback(ranks[-1].kill)
        outputs, errors = zip(*(each.communicate(timeout=120) for each in ranks), strict=True)
    assert outputs == tuple(f"rank {rank} of 4 is correct over wire\n" for rank in range(4)), errors
    assert "".join(errors).count("connected by tcp over wire") == 1, errors

"""The fixtures that give pools of ranks. A conftest.py takes them with a star import.

`pool` is each device in each cluster, and `gpu_pool` the GPU in each. `node_pool` is each device within one node, and
`cpu_pool` the CPU there. `transfer_pool` is `pool` without the cluster that differs only in an exchange's mode.
"""

import pytest
import torch

import expertway
from support.cluster import ONE_NODE, Cluster
from support.pool import Pool, Processes

__all__ = ["cpu_pool", "gpu_pool", "node_pool", "pool", "pytest_configure", "transfer_pool"]

# With 2, 3, 4 and 8 ranks, two nodes are 2x1, unequal, 2x2 and 2x4.
CLUSTERS = {
    "": ONE_NODE,
    "-relay-tcp": Cluster(2),
    "-direct-tcp": Cluster(2, "direct"),
    "-relay-reordered": Cluster(-3, link="efa"),
}

# Shared by every conftest.py that imports the fixtures, so that one run has one set per device.
_PROCESSES = {device_type: Processes(device_type) for device_type in ("cpu", "cuda")}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "nodes: repeats a test across nodes")
    for each in _PROCESSES.values():
        config.add_cleanup(each.close)


def _params(device_types, clusters=CLUSTERS):
    return [
        pytest.param(
            (device_type, CLUSTERS[name]),
            id=device_type + name,
            marks=[pytest.mark.gpu] * (device_type == "cuda") + [pytest.mark.nodes] * bool(name),
        )
        for device_type in device_types
        for name in clusters
    ]


def _pool_for(device_type, cluster):
    if device_type == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("PyTorch sees no GPU")
        if not expertway.built_with_cuda():
            pytest.skip("Expertway was built without CUDA")
    return Pool(_PROCESSES[device_type]).across(cluster)


@pytest.fixture(scope="session", params=_params(["cpu", "cuda"]))
def pool(request):
    return _pool_for(*request.param)


@pytest.fixture(scope="session", params=_params(["cpu", "cuda"], ["", "-relay-tcp", "-relay-reordered"]))
def transfer_pool(request):
    return _pool_for(*request.param)


@pytest.fixture(scope="session", params=_params(["cuda"]))
def gpu_pool(request):
    return _pool_for(*request.param)


@pytest.fixture(scope="session", params=_params(["cpu", "cuda"], [""]))
def node_pool(request):
    return _pool_for(*request.param)


@pytest.fixture(scope="session")
def cpu_pool():
    return _pool_for("cpu", ONE_NODE)

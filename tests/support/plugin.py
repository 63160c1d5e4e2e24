"""The fixtures `pool` (once per device), `cpu_pool` and `gpu_pool`. A conftest.py takes them with a star import."""

import pytest
import torch

import expertway
from support.pool import Pool

__all__ = ["cpu_pool", "gpu_pool", "pool", "pytest_configure", "pytest_itemcollected"]

# Shared by every conftest.py that imports the fixtures, so that one run has one pool per device.
_POOLS = {device_type: Pool(device_type) for device_type in ("cpu", "cuda")}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    for each in _POOLS.values():
        config.add_cleanup(each.close)


def pytest_itemcollected(item):
    if "gpu_pool" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.gpu)


def _pool_for(device_type):
    if device_type == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("PyTorch sees no GPU")
        if not expertway.built_with_cuda():
            pytest.skip("Expertway was built without CUDA")
    return _POOLS[device_type]


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pool(request):
    return _pool_for(request.param)


@pytest.fixture(scope="session")
def cpu_pool():
    return _pool_for("cpu")


@pytest.fixture(scope="session")
def gpu_pool():
    return _pool_for("cuda")

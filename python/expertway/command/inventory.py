"""What a rank can tell about its machine and software, without any peer."""

import ctypes
import os
import platform
import re
import socket
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import torch

import expertway
from expertway.command.outcome import counted
from expertway.environment import PREFIX, mistyped_variables
from expertway.launch import Rank

_RECORDED_PREFIXES = (PREFIX, "NCCL_", "GLOO_", "FI_", "NVSHMEM_", "DEEP_EP_", "CUDA_")
_TOOL_SECONDS = 10
# CUdevice_attribute and its values, from cuda.h. torch does not give these.
_RDMA_WRITES_ORDERING = 118
_MPS_ENABLED = 133
_ORDERINGS = {0: "no device", 100: "itself", 200: "all devices"}


class Gpu(TypedDict):
    name: str
    uuid: str
    index: int
    capability: list[int]
    sms: int
    memory_bytes: int
    mps: bool | None
    """None if the driver does not say, as with the next."""
    orders_writes_for: str | None
    peer_access: dict[str, bool]
    """By UUID, for the other GPUs that this rank sees."""


class Inventory(TypedDict):
    rank: int
    host: str
    cpu: str
    cores: list[int]
    gpu: Gpu | None
    """The one that this rank uses."""
    visible_gpus: int
    versions: dict[str, str | None]
    built: dict[str, bool]
    rdma_ports: dict[str, dict[str, str]]
    variables: dict[str, str]
    mistyped: list[str]


def _read(path: Path | str, pattern: str = r"(.+)") -> str | None:
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1].strip()
    return None


def _driver_attribute(attribute: int, index: int) -> int | None:
    value = ctypes.c_int()
    with suppress(OSError):
        if ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), attribute, index) == 0:
            return value.value
    return None


def _describe_gpu(index: int) -> Gpu:
    everyones = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
    own, mps = everyones[index], _driver_attribute(_MPS_ENABLED, index)
    ordering = _driver_attribute(_RDMA_WRITES_ORDERING, index)
    return {
        "name": own.name,
        "uuid": str(own.uuid),
        "index": index,
        "capability": [own.major, own.minor],
        "sms": own.multi_processor_count,
        "memory_bytes": own.total_memory,
        "mps": None if mps is None else bool(mps),
        "orders_writes_for": None if ordering is None else _ORDERINGS.get(ordering),
        "peer_access": {
            str(other.uuid): torch.cuda.can_device_access_peer(index, peer)
            for peer, other in enumerate(everyones)
            if peer != index
        },
    }


def rdma_ports(devices: Path = Path("/sys/class/infiniband")) -> dict[str, dict[str, str]]:
    return {
        f"{port.parents[1].name}:{port.name}": {
            name: _read(port / name, r"(?:\d+: )?(.+)") or "unknown" for name in ("state", "rate", "link_layer")
        }
        for port in sorted(devices.glob("*/ports/*"))
    }


def take_inventory(rank: Rank) -> Inventory:
    on_gpu = rank.device.type == "cuda"
    nccl = torch.cuda.nccl.version() if on_gpu and torch.distributed.is_nccl_available() else ()  # type: ignore[no-untyped-call]
    return {
        "rank": rank.rank,
        "host": socket.gethostname(),
        "cpu": _read("/proc/cpuinfo", r"model name\s*:(.+)") or platform.machine(),
        "cores": sorted(os.sched_getaffinity(0)),
        "gpu": _describe_gpu(rank.device.index) if on_gpu else None,
        "visible_gpus": torch.cuda.device_count(),
        "versions": {
            "expertway": expertway.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            "nccl": ".".join(map(str, nccl)) or None,
            "driver": _read("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s"),
            "linux": platform.release(),
        },
        "built": {"cuda": expertway.built_with_cuda(), "network": expertway.built_with_network()},
        "rdma_ports": rdma_ports(),
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_RECORDED_PREFIXES)},
        "mistyped": mistyped_variables(),
    }


def gpu_topology(rank: Rank, reporters: list[int]) -> str | None:
    """nvidia-smi's matrix of the links between GPUs and NICs, from the given ranks."""
    if rank.rank in reporters and rank.device.type == "cuda":
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True, timeout=_TOOL_SECONDS)
    return None


def ranks_by_host(inventories: Sequence[Inventory]) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for each in inventories:
        hosts[each["host"]].append(each["rank"])
    return hosts


def gpu_sharers(inventories: Sequence[Inventory]) -> list[list[int]]:
    """The ranks of each GPU that has several."""
    users = defaultdict(list)
    for each in inventories:
        if each["gpu"]:
            users[each["gpu"]["uuid"]].append(each["rank"])
    return [ranks for ranks in users.values() if len(ranks) > 1]


def describe_hardware(inventories: Sequence[Inventory]) -> str:
    gpus = {each["gpu"]["uuid"]: each["gpu"]["name"] for each in inventories if each["gpu"]}
    cores = {(each["host"], core): each["cpu"] for each in inventories for core in each["cores"]}
    if gpus:
        devices = [f"{count} x {name}" for name, count in Counter(gpus.values()).items()]
    else:
        devices = [f"{counted(count, 'core')} of {name}" for name, count in Counter(cores.values()).items()]
    hosts = counted(len(ranks_by_host(inventories)), "host")
    return f"{counted(len(inventories), 'rank')} on {hosts}, with {' and '.join(devices)}"


def describe_versions(inventory: Inventory) -> str:
    return ", ".join(f"{name} {version}" for name, version in inventory["versions"].items() if version)

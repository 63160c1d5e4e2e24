"""Reads from a launcher's variables which rank this process is, and where the ranks can meet."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from expertway.command.outcome import UsageError

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29000)  # Below the ephemeral ports and torch's own default.
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


class _Launcher(NamedTuple):
    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str | None


# The innermost first: srun often starts the others. A batch script has no step, and so is no rank.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", None),
)


class Job(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    one_host: bool
    host: str | None
    """Rank 0's. None if only MPI can tell."""
    port: int
    served: bool
    """The launcher itself keeps a store at that address."""


def find_job(environment: Mapping[str, str] = os.environ) -> Job | None:
    """None if no launcher started this process as a rank."""
    for launcher in _LAUNCHERS:
        if all(environment.get(name) for name in (launcher.rank, launcher.size, launcher.local_rank)):
            job = _read_job(launcher, environment)
            # A single task is an interactive shell, or a way to reach a node.
            return None if job.launcher == "srun" and job.size == 1 else job
    return None


def _number(environment: Mapping[str, str], name: str, allowed: range) -> int:
    text = environment[name].strip()
    if not text.isdecimal() or int(text) not in allowed:
        raise UsageError(f"{name} is {environment[name]!r}; expected {allowed[0]} to {allowed[-1]}")
    return int(text)


def _read_job(launcher: _Launcher, environment: Mapping[str, str]) -> Job:
    size = _number(environment, launcher.size, range(1, 1 << 20))
    rank, local_rank = (_number(environment, name, range(size)) for name in (launcher.rank, launcher.local_rank))
    if launcher.local_size is None:
        one_host = environment.get("SLURM_STEP_NUM_NODES") == "1"
    else:
        one_host = environment.get(launcher.local_size) == str(size)
    served = launcher.name == "torchrun" and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = LOOPBACK if one_host and not served else environment.get("MASTER_ADDR", "").strip() or None
    if host is None and launcher.name != "mpirun":
        if launcher.name == "torchrun" or not environment.get("SLURM_STEP_NODELIST"):
            raise UsageError(f"{launcher.rank} is set, but MASTER_ADDR is not; set it to the host of rank 0")
        host = first_host(environment["SLURM_STEP_NODELIST"])
    return Job(launcher.name, rank, size, local_rank, one_host, host, _port(environment), served)


def _port(environment: Mapping[str, str]) -> int:
    """Derived from the job's name, so that two jobs on one host seldom collide."""
    if environment.get("MASTER_PORT", "").strip():
        return _number(environment, "MASTER_PORT", range(1, 1 << 16))
    name = " ".join(environment.get(variable, "") for variable in _JOB_NAMES)
    return _PORTS[zlib.crc32(name.encode()) % len(_PORTS)]


def first_host(node_list: str) -> str:
    """Of a list in Slurm's short form, such as "gpu[03-05,09],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0].strip()

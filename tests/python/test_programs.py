"""Whole programs under each launcher. How ranks start does not depend on the device, so these use the CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import needs_network

ROOT = Path(__file__).parents[2]
RANK_PROGRAM = Path(__file__).with_name("rank_program.py")
SMALL = ["--tokens", "9", "--hidden", "128", "--experts", "8", "--topk", "2"]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
}


def output_of(*command):
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_one_process_needs_no_group():
    assert output_of(sys.executable, RANK_PROGRAM, "alone") == "rank 0 of 1 is correct\n"


def test_mpirun():
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    output = output_of("mpirun", "--host", "localhost:2", "-n", "2", sys.executable, RANK_PROGRAM, "mpi")
    assert sorted(output.splitlines()) == ["rank 0 of 2 is correct", "rank 1 of 2 is correct"]


@pytest.mark.parametrize(
    "launcher",
    [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]],
    ids=["its own ranks", "torchrun"],
)
def test_the_example(launcher):
    output = output_of(sys.executable, *launcher, ROOT / "examples/moe_layer.py", "--device=cpu", "--ranks=2", *SMALL)
    assert "2 ranks on cpu" in output
    assert "Matches the one-process result" in output


def test_the_round_trip_benchmark_checks_every_mode():
    arguments = ["--device=cpu", "--ranks=2", "--sms=1", "--json", *SMALL]
    output = output_of(sys.executable, ROOT / "benchmarks/round_trip.py", *arguments)
    assert [json.loads(line)["mode"] for line in output.splitlines()] == [
        "slabs",
        "slabs-late",
        "slabs-split",
        "grouped",
        "compact",
    ]


def test_the_round_trip_benchmark_checks_the_other_formats():
    arguments = ["--device=cpu", "--ranks=2", "--sms=1", "--json", *SMALL, "--mode", "slabs", "compact"]
    arguments += ["--format", "mxfp8", "nvfp4", "--combine", "fp8"]
    rows = map(json.loads, output_of(sys.executable, ROOT / "benchmarks/round_trip.py", *arguments).splitlines())
    assert [(row["format"], row["combine"]) for row in rows] == [("mxfp8", "fp8"), ("nvfp4", "fp8")] * 2


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=needs_network)])
def test_the_cpu_benchmark_checks_both_sides(nodes):
    arguments = ["--json", *SMALL, "--tokens=700", f"--nodes={nodes}"]
    row = json.loads(output_of(sys.executable, ROOT / "benchmarks/beside_gloo.py", *arguments))
    assert row["ratio"] == row["gloo_ms"] / row["expertway_ms"]


def test_the_transfer_benchmark_checks_every_call():
    lines = output_of(sys.executable, ROOT / "benchmarks/transfers.py", "--bytes=1000").splitlines()
    assert [line.split()[0] for line in lines[1:]] == [
        "send_and_receive",
        "look_up",
        "all_gather",
        "reduce_scatter",
        "all_reduce",
        "copy_weights",
        "add_gradients",
    ]


def test_the_sweep_lists_the_worst_case_first():
    arguments = ["--device=cpu", "--tokens=3", "--only", "compact", "short rows", "1 ranks"]
    rows = output_of(sys.executable, ROOT / "benchmarks/sweep.py", *arguments).splitlines()[1:]
    assert sorted(row[:20].strip() for row in rows) == ["1 ranks", "compact", "short rows"]
    ratios = [float(row.split()[-1]) for row in rows]
    assert ratios == sorted(ratios, reverse=True)

"""Runs the `expertway` command in the test's own process, which saves importing torch again."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch

import expertway
from expertway.command.main import run

_HAS_GPU = expertway.built_with_cuda() and torch.cuda.is_available()
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not _HAS_GPU, reason="needs a GPU and the CUDA kernels")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]


def expertway_command(*arguments):
    """The exit code, the output and the errors."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            code = run(list(map(str, arguments)))
        except SystemExit as ending:
            code = ending.code
    return code, output.getvalue(), errors.getvalue()


def report_and_text(folder, *arguments, code=0):
    """Both forms from one run. The text is on one line."""
    found, output, errors = expertway_command(*arguments, "--output", folder / "report.json")
    assert found == code, output + errors
    return json.loads((folder / "report.json").read_text()), " ".join(output.split())


def inventory(rank, gpu=None, **changes):
    """Of a healthy rank. `gpu` has the changes to a healthy GPU of its own."""
    healthy = {"name": "H100", "uuid": f"gpu{rank}", "index": rank, "capability": [9, 0], "sms": 132, "mps": False}
    healthy |= {"memory_bytes": 80 << 30, "orders_writes_for": "itself", "peer_access": {}}
    return {
        "rank": rank,
        "host": "host",
        "cpu": "CPU",
        "cores": list(range(8)),
        "gpu": None if gpu is None else healthy | gpu,
        "visible_gpus": 0 if gpu is None else 8,
        "versions": {"expertway": "1", "torch": "2", "cuda": "13", "driver": None},
        "built": {"cuda": True, "network": True},
        "rdma_ports": {},
        "variables": {},
        "mistyped": [],
    } | changes

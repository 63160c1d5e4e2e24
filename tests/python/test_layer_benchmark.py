"""The benchmark compares the two layers' outputs and gradients before it times them."""

import json
import sys

from test_programs import ROOT, SMALL, output_of


def test_the_layer_benchmark_checks_both_sides():
    output = output_of(sys.executable, ROOT / "benchmarks/layer.py", "--json", *SMALL, "--tokens=300", "--width=16")
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["step"] for row in rows] == ["forward", "training"]
    assert all(row["ratio"] == row["all_to_all_ms"] / row["expertway_ms"] for row in rows)

"""The manual's Python examples, which carry their own assertions, run as one program per page on one CPU rank."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def examples_of(page):
    """Prose becomes blank lines, so that a traceback's line numbers are the page's."""
    program = ""
    for example in re.finditer(r"^```python\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        program += "\n" * (page.count("\n", 0, example.start(1)) - program.count("\n")) + example[1]
    return program


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    program = examples_of((ROOT / page).read_text())
    if "transformers" in program:
        pytest.importorskip("transformers")
    assert "assert" in program, f"{page} has no example that checks its result"
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", program], env=without_gpu, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr

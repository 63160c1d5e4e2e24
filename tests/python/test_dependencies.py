"""Libraries that may change underneath an installation."""

import re
import shutil
import subprocess

import pytest

import expertway
from expertway import _native
from support.cluster import Cluster
from support.pool import DEADLINE, new_exchange


def test_the_extension_needs_no_library_that_torch_brings():
    """So another torch, with another NCCL, cannot take a symbol from it. `ldd -r` lists those that are unresolved."""
    report = subprocess.run(["ldd", "-r", _native.__file__], capture_output=True, text=True, timeout=DEADLINE)
    text = report.stdout + report.stderr
    libraries = re.findall(r"^\t(lib[\w+-]+)\.so", text, re.MULTILINE)
    assert "libc" in libraries, text
    assert not [name for name in libraries if re.match(r"lib(nccl|nvshmem|torch|c10|cuda|fabric)", name)]
    assert not [name for name in re.findall(r"undefined symbol: (\w+)", text) if not re.match(r"_?Py", name)]


def load_on_rank_1(rank, library, match):
    with pytest.MonkeyPatch.context() as patch:
        if rank.rank == 1:
            patch.setenv("EXPERTWAY_LIBFABRIC", str(library))
        with pytest.raises(expertway.Error, match=match):
            new_exchange(rank, window_bytes=2 << 20)


def test_another_library_in_place_of_libfabric(node_pool):
    node_pool.across(Cluster(2)).run(2, load_on_rank_1, "libm.so.6", "rank 1: 'libm.so.6' is not libfabric")


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_an_old_libfabric_is_refused_with_both_versions(node_pool, tmp_path):
    functions = ("version", "getinfo", "dupinfo", "freeinfo", "fabric", "strerror")
    source = "".join(f"unsigned fi_{name}(void) {{ return 1 << 16 | 2; }}\n" for name in functions)
    library = tmp_path / "libfabric.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, text=True, check=True)
    node_pool.across(Cluster(2)).run(2, load_on_rank_1, library, r"rank 1: .* is libfabric 1\.2; 1\.\d+ or newer")

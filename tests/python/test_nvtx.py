"""The ranges that a profiler sees. NVTX loads a small library in its place."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import expertway

NVCC = shutil.which("nvcc")
PROFILER = r"""
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static const void* create(const char* name) { return name; }
static int push(const char* domain, const nvtxEventAttributes_t* event) {
  return printf("%s:%s(", domain, event->message.ascii);
}
static int pop(const char* domain) { return printf(") "); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t tables) {
  const NvtxExportTableCallbacks* callbacks = tables(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""
PROGRAM = """
import torch, expertway
exchange = expertway.Exchange(experts=1, device="cpu")
x, ids = torch.ones(1, 8), torch.tensor([[0]])
exchange.combine(x, exchange.dispatch(x, ids))
exchange.send_combine(x, exchange.send_dispatch(x, ids).receive()).receive()
exchange.barrier()
"""


@pytest.mark.skipif(not (expertway.built_with_cuda() and NVCC and shutil.which("cc")), reason="needs the CUDA toolkit")
def test_each_call_is_one_range_in_our_domain(tmp_path):
    library, headers = tmp_path / "profiler.so", Path(NVCC).resolve().parents[1] / "include"
    build = ["cc", "-shared", "-fPIC", "-I", headers, "-xc", "-o", library, "-"]
    subprocess.run(build, input=PROFILER, text=True, check=True)
    profiled = os.environ | {"NVTX_INJECTION64_PATH": str(library), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=profiled, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    calls = ("dispatch", "combine", "send_dispatch", "receive_dispatch", "send_combine", "receive_combine", "barrier")
    assert [each for each in done.stdout.split() if each.startswith("expertway:")] == [
        f"expertway:{call}()" for call in calls
    ]

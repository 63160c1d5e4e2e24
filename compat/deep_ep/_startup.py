"""DeepEP's start-up steps. Expertway is compiled ahead of time and links no NCCL, so most have nothing to do."""

from typing import Any


def find_cuda_home() -> str | None:
    """The CUDA toolkit that PyTorch finds, if any. Expertway does not use it at run time."""
    from torch.utils.cpp_extension import CUDA_HOME

    return CUDA_HOME


def check_nccl_so() -> None:
    """Any NCCL, or none, will do."""


def init_jit() -> None:
    """No kernel is compiled at run time."""


def check_nvlink_connections(group: Any) -> None:
    """NVLink is not required. Creating a buffer reports ranks that cannot map each other's memory."""


def is_sm90_compiled() -> bool:
    """Whether the FP8 paths exist, which they do on every device."""
    return True

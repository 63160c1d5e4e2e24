"""The CPU windows that this process has mapped."""

import ctypes
import re
from pathlib import Path

import torch


def windows():
    """The first and the end address of each exchange's mapping, which holds the windows of all the node's ranks."""
    spans = re.findall(r"^(\w+)-(\w+) .*memfd:expertway", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return {(int(start, 16), int(end, 16)) for start, end in spans}


def memory_at(start, end):
    """As a tensor of bytes."""
    return torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=torch.uint8)

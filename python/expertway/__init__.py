"""Moves mixture-of-experts tokens to their experts and back."""

from importlib.metadata import version

from expertway._native import (
    DEFAULT_WINDOW_BYTES,
    BadIdError,
    CapacityError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerTimeoutError,
    Routing,
    built_with_cuda,
    window_bytes_for,
)
from expertway.batch import Batch, Routes, routes
from expertway.exchange import Exchange, Pending, Traffic
from expertway.options import CombineOptions, DispatchOptions

__version__ = version("expertway")

__all__ = [
    "DEFAULT_WINDOW_BYTES",
    "BadIdError",
    "Batch",
    "CapacityError",
    "CombineOptions",
    "DispatchOptions",
    "Error",
    "Exchange",
    "InvalidArgumentError",
    "MismatchError",
    "PeerTimeoutError",
    "Pending",
    "Routes",
    "Routing",
    "Traffic",
    "built_with_cuda",
    "routes",
    "window_bytes_for",
]

"""Moves mixture-of-experts tokens to their experts and back."""

from importlib.metadata import version

from expertway import balance, statistics
from expertway._native import (
    DEFAULT_WINDOW_BYTES,
    SIGNAL_STEP,
    BadIdError,
    CallInterruptedError,
    CapacityError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerTimeoutError,
    Routing,
    built_with_cuda,
    built_with_network,
    window_bytes_for,
)
from expertway.batch import Batch
from expertway.debug import CorruptionError
from expertway.exchange import Exchange, NetworkTraffic, Pending, RouteCounts, Traffic, Transport, nodes_of
from expertway.options import CombineOptions, DispatchOptions
from expertway.routing import Routes, routes, sent_ids, source_ends
from expertway.transfers import Collectives, Pipeline, Plan, Replicas, Tables

__version__ = version("expertway")

__all__ = [
    "DEFAULT_WINDOW_BYTES",
    "SIGNAL_STEP",
    "BadIdError",
    "Batch",
    "CallInterruptedError",
    "CapacityError",
    "Collectives",
    "CombineOptions",
    "CorruptionError",
    "DispatchOptions",
    "Error",
    "Exchange",
    "InvalidArgumentError",
    "MismatchError",
    "NetworkTraffic",
    "PeerTimeoutError",
    "Pending",
    "Pipeline",
    "Plan",
    "Replicas",
    "RouteCounts",
    "Routes",
    "Routing",
    "Tables",
    "Traffic",
    "Transport",
    "balance",
    "built_with_cuda",
    "built_with_network",
    "nodes_of",
    "routes",
    "sent_ids",
    "source_ends",
    "statistics",
    "window_bytes_for",
]

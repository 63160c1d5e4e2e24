"""The memory that a rank needs, worked out without an exchange. tests/python/test_command_plan.py holds it to one."""

from typing import NamedTuple

from expertway import _native
from expertway.benchmark.formats import SCALE_GROUP
from expertway.benchmark.network_model import chance_of_any, round_up
from expertway.benchmark.workload import Case

MIB = 1 << 20
_PAGE = 2 * MIB


class Memory(NamedTuple):
    """Bytes on a rank that holds the most experts."""

    window: int
    network: int
    network_state: int
    """The page that follows the window across nodes."""
    batch: int
    """What dispatch returns: rows, scales, weights and routing."""
    combined: int
    """What combine returns."""


def memory_for(case: Case, ranks_per_node: int, relay: bool, window_bytes: int) -> Memory:
    window_bytes = round_up(window_bytes, _PAGE)
    network, network_state = _native.network_memory(case.ranks, ranks_per_node, relay, window_bytes)
    return Memory(
        window=window_bytes,
        network=network,
        network_state=network_state,
        batch=_batch_bytes(case),
        combined=2 * case.tokens * case.hidden,
    )


def _rows(case: Case, local_experts: int) -> int:
    """Static sizes hold the worst case. Exact ones are the average under uniform routing."""
    tokens = case.ranks * (case.max_tokens or case.tokens)
    if case.decode:
        return tokens * {"compact": 1, "grouped": case.topk}.get(case.mode, local_experts)
    if case.mode == "compact":
        return round(tokens * chance_of_any(local_experts, case.experts, case.topk))
    # Half of an alignment pads each expert, on average.
    return round(local_experts * (tokens * case.topk / case.experts + (case.alignment - 1) / 2))


def _batch_bytes(case: Case) -> int:
    local_experts = len(case.experts_of(0))
    row = case.hidden + 4 * case.hidden // SCALE_GROUP if case.fp8 else 2 * case.hidden
    weights_and_ids = 12 * case.topk if case.mode == "compact" else 4
    choices = 16 * case.tokens * case.topk
    routes = 8 * case.ranks * (case.max_tokens or case.tokens) * case.topk
    counts = 4 * (case.ranks + 3) * (local_experts + 3)
    return _rows(case, local_experts) * (row + weights_and_ids) + choices + routes + counts

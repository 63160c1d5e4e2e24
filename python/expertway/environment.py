"""Finds `EXPERTWAY_*` variables that nothing reads, since a mistyped setting is otherwise ignored in silence."""

import difflib
import os
from collections.abc import Mapping

PREFIX = "EXPERTWAY_"
RUN_VARIABLES = (
    "EXPERTWAY_DEBUG",
    "EXPERTWAY_LIBFABRIC",
    "EXPERTWAY_MODE",
    "EXPERTWAY_NICS",
    "EXPERTWAY_NIC_MAP",
    "EXPERTWAY_NODE",
    "EXPERTWAY_PROVIDER",
    "EXPERTWAY_PROXY_THREADS",
    "EXPERTWAY_STAGED",
    "EXPERTWAY_STATISTICS",
    "EXPERTWAY_TRAFFIC_CLASS",
)
BUILD_VARIABLES = ("EXPERTWAY_CUDA", "EXPERTWAY_NETWORK")
_KNOWN = RUN_VARIABLES + BUILD_VARIABLES
# Takes a prefix with a letter missing, added or swapped, and leaves other programs' EXPERT_* alone.
_PREFIX_LIKENESS = 0.85


def mistyped_variables(environment: Mapping[str, str] = os.environ) -> list[str]:
    """A sentence for each variable that looks like a setting and is none, with the nearest real name."""
    return [
        f"{name} is set, but Expertway has no such setting. The nearest is {_nearest(name)}."
        for name in sorted(environment)
        if name not in _KNOWN and _looks_like_ours(name)
    ]


def _prefix_and_rest(name: str) -> tuple[str, str]:
    prefix, _, rest = name.upper().replace("-", "_").replace("EXPERT_WAY", "EXPERTWAY").partition("_")
    return prefix, rest


def _looks_like_ours(name: str) -> bool:
    prefix, _ = _prefix_and_rest(name)
    ours = PREFIX.rstrip("_")
    return prefix.startswith(ours) or bool(difflib.get_close_matches(prefix, [ours], cutoff=_PREFIX_LIKENESS))


def _nearest(name: str) -> str:
    """The prefix is left out, since it would make all names look alike."""
    rest = _prefix_and_rest(name)[1] or name.upper()[len(PREFIX) - 1 :]
    return PREFIX + difflib.get_close_matches(rest, [known.removeprefix(PREFIX) for known in _KNOWN], cutoff=0)[0]

"""Several nodes on one machine. The ranks' environment decides them, so a test needs no change to run across nodes."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import expertway

MOCK_FABRIC = Path(os.environ.get("TEST_BUILD", "build/main"), "tests/fabric/libmock_fabric.so").resolve()
needs_network = pytest.mark.skipif(not expertway.built_with_network(), reason="built without the network transport")
_VARIABLES = ("MOCK_FABRIC", *(f"EXPERTWAY_{name}" for name in ("NODE", "MODE", "PROVIDER", "LIBFABRIC", "STAGED")))


@dataclass(frozen=True)
class Cluster:
    # Each rank's node as a letter. Or a number of nodes, which take runs of ranks; if negative, ranks in turn.
    layout: str | int = 1
    mode: str = "relay"
    link: str = "tcp"  # Or the provider whose rules the reordering mock is to have.

    def nodes(self, ranks):
        """Numbered from zero, in the order of their first ranks."""
        if isinstance(self.layout, str):
            names = self.layout[:ranks]
        elif self.layout < 0:
            names = [rank % -self.layout for rank in range(ranks)]
        else:
            names = [rank * self.layout // ranks for rank in range(ranks)]
        return [list(dict.fromkeys(names)).index(name) for name in names]

    def sites(self, ranks):
        """For each rank, the lowest of those whose rows are summed before they go home."""
        nodes = self.nodes(ranks)
        return [nodes.index(node) for node in nodes] if self.mode == "relay" and max(nodes) else list(range(ranks))

    def expect(self):
        """Tells the checks, but not the library."""
        global _current
        _current = self

    def enter(self, rank, ranks):
        self.expect()
        for name in _VARIABLES:
            os.environ.pop(name, None)
        if self.layout == 1:
            return
        node = self.nodes(ranks)[rank]
        os.environ.update(EXPERTWAY_NODE=f"node{node}", EXPERTWAY_MODE=self.mode, EXPERTWAY_PROVIDER=self.link)
        if self.link != "tcp":
            os.environ.update(EXPERTWAY_LIBFABRIC=str(MOCK_FABRIC), MOCK_FABRIC=self.link)
            os.environ["MOCK_FABRIC_SEED"] = str(ranks)  # Odd seeds have stricter rules.
            os.environ["EXPERTWAY_STAGED"] = str(rank % 2)  # So that the CPU takes a GPU's path too.


ONE_NODE = _current = Cluster()


def current():
    """In a rank's process."""
    return _current

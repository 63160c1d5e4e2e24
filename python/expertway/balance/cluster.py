"""The ranks that a plan can use."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Cluster(NamedTuple):
    nodes: Ints
    """[ranks]: each one's node, numbered from zero without gaps."""
    slots: Ints
    """[ranks]: how many different experts each one holds. No two differ by more than one."""

    @classmethod
    def of(cls, nodes: Ints, slots: Ints) -> "Cluster":
        return cls(np.unique(nodes, return_inverse=True)[1], slots)

    @property
    def ranks(self) -> int:
        return len(self.nodes)

    @property
    def node_ranks(self) -> Ints:
        return np.bincount(self.nodes)

    @property
    def node_slots(self) -> Ints:
        return np.bincount(np.repeat(self.nodes, self.slots), minlength=len(self.node_ranks))

"""DeepEP's domains: how a group's ranks are spread over nodes."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.distributed import ProcessGroup

from expertway import nodes_of
from expertway.group import as_group, gathering_on


class Domains(NamedTuple):
    nodes: list[int]
    """Each rank's node."""
    rank: int

    def physical(self) -> tuple[int, int]:
        """The nodes, and the ranks in this rank's."""
        return max(self.nodes) + 1, self.nodes.count(self.nodes[self.rank])

    def logical(self, allow_hybrid_mode: bool) -> tuple[int, int]:
        """Callers find a rank's node by dividing by the scale-up size, so only equal runs of ranks count as hybrid."""
        nodes, each = self.physical()
        in_equal_runs = self.nodes == [node for node in range(nodes) for _ in range(each)]
        return (nodes, each) if allow_hybrid_mode and in_equal_runs else (1, len(self.nodes))


# As in DeepEP, only the first question about a process group involves its other ranks.
_known: WeakKeyDictionary[ProcessGroup, Domains] = WeakKeyDictionary()


def remember(group: Any, domains: Domains) -> Domains:
    if isinstance(group, ProcessGroup):
        _known[group] = domains
    return domains


def on_any_rank(group: Any, device: torch.device, condition: bool) -> bool:
    """Collective. Ranks that disagree about creating an object then all try, and all get its error."""
    with gathering_on(device):
        return b"1" in as_group(group).all_gather(b"1" if condition else b"0")


def domains_of(group: Any) -> Domains:
    if isinstance(group, ProcessGroup) and group in _known:
        return _known[group]
    return remember(group, Domains(nodes_of(group), as_group(group).rank))

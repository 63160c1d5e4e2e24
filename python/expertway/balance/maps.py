"""A rank's `expert_map`, from what the slots hold."""

import numpy as np

from expertway.balance.cluster import Ints


def _starts(counts: Ints) -> Ints:
    return np.cumsum(counts) - counts


class Replicas:
    """The replicas of all layers in one list, by layer, expert, node and rank. A row is one layer's expert.

    Args:
        held: [layers, slots]: each slot's expert, or -1.
        experts: In a layer.
        owners: [slots]: each slot's rank.
        nodes: [ranks]: each one's node, or -1 for a rank that neither sends nor receives.
    """

    def __init__(self, held: Ints, experts: int, owners: Ints, nodes: Ints) -> None:
        layer, slot = np.nonzero((held >= 0) & (nodes[owners] >= 0))
        row = layer * experts + held[layer, slot]
        order = np.lexsort((slot, nodes[owners[slot]], row))
        self._shape, self._nodes = (len(held), experts), nodes
        self._row, self._slot, self._owner = row[order], slot[order], owners[slot[order]]
        self._counts = np.bincount(row, minlength=len(held) * experts)
        self._column = np.arange(len(row)) - _starts(self._counts)[self._row]

    def even_map(self, width: int) -> Ints:
        return self._as_map(self._slot, width)

    def local_map(self, rank: int, width: int) -> Ints:
        """Prefers the rank's own replica and then its node's, but only so far that all replicas stay equally busy.

        Over all ranks' maps, an expert's row has `ranks * replicas` entries, so each replica gets `ranks` of them. It
        gives them first to its own rank, then to the rest of its node, and what is left to the nodes that are short.
        """
        row, node_of, node = self._row, self._nodes[self._owner], self._nodes[rank]
        node_ranks = np.bincount(self._nodes[self._nodes >= 0])
        spare = node_ranks.sum() - self._counts  # What a replica has left after its own rank.

        # [rows, nodes]. Guests are the ranks without a replica.
        holders = np.bincount(row * len(node_ranks) + node_of, minlength=len(spare) * len(node_ranks))
        holders = holders.reshape(len(spare), -1)
        first_holder = _starts(holders.ravel()).reshape(holders.shape)
        guests = node_ranks - holders
        wanted = guests * self._counts[:, None]
        served = np.minimum(wanted, holders * spare[:, None])
        first_unserved = _starts((wanted - served).ravel()).reshape(holders.shape)

        # A node's holders serve its entries in turn, and its guests take them in turn.
        seat = np.arange(len(row)) - first_holder[row, node_of]
        left = spare[row] - (served[row, node_of] + holders[row, node_of] - 1 - seat) // holders[row, node_of]
        holders_before = np.bincount(row[(node_of == node) & (self._owner < rank)], minlength=len(spare))
        guest = np.count_nonzero(self._nodes[:rank] == node) - holders_before[row]
        entry = self._column * guests[row, node] + guest
        near = first_holder[row, node] + entry % np.maximum(holders[row, node], 1)
        far = np.searchsorted(np.cumsum(left), first_unserved[row, node] + entry - served[row, node], side="right")

        own = np.full(len(spare), -1)
        own[row[self._owner == rank]] = np.flatnonzero(self._owner == rank)
        chosen = np.where(own[row] >= 0, own[row], np.where(entry < served[row, node], near, far))
        return self._as_map(self._slot[chosen], width)

    def _as_map(self, slots: Ints, width: int) -> Ints:
        table = np.full((len(self._counts), width), -1)
        table[self._row, self._column] = slots
        return table.reshape(*self._shape, width)

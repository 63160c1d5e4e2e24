"""Puts replicas on ranks. Layers are independent, and take each step side by side so that NumPy does the looping."""

import numpy as np

from expertway.balance.cluster import Cluster, Flags, Ints

_NEVER = 1 << 60  # The cost of what is not allowed.
_LAST_RESORT = 1 << 50  # More than any load.
_PRECISION = 500  # Gains under the mean load over this are not worth a step.
_MOST_OFFERED = 16  # Of one rank's replicas in one step, which bounds its memory.


class Packing:
    """It begins empty. `weights` [layers, experts] is the load of one replica, and `welcome` comes from `locality`."""

    def __init__(self, weights: Ints, welcome: Ints, cluster: Cluster) -> None:
        layers, experts = weights.shape
        self._cluster = cluster
        # An empty place holds -1, which indexes one more expert: it weighs nothing, and no rank can take it.
        self._weights = np.pad(weights, ((0, 0), (0, 1)))
        self._welcome = np.pad(welcome, ((0, 0), (0, 1), (0, 0)))
        self._holds = np.zeros((layers, experts + 1, cluster.ranks), dtype=np.bool_)
        self._holds[:, -1] = True
        self.held = np.full((layers, cluster.ranks, cluster.slots.max()), -1)
        self.loads = np.zeros((layers, cluster.ranks), dtype=np.int64)

    def _put(self, layer: Ints, rank: Ints, place: Ints, expert: Ints) -> None:
        self.held[layer, rank, place] = expert
        self._account(layer, rank, expert, 1)

    def _take(self, layer: Ints, rank: Ints, place: Ints) -> Ints:
        expert = self.held[layer, rank, place]
        self._account(layer, rank, expert, -1)
        return expert

    def _account(self, layer: Ints, rank: Ints, expert: Ints, change: int) -> None:
        self._holds[layer, expert, rank] = change > 0
        self._welcome[layer, expert, self._cluster.nodes[rank]] -= change
        self.loads[layer, rank] += change * self._weights[layer, expert]

    def fill(self, replicas: Ints) -> None:
        """The heaviest replica first, each on the idlest rank where it is welcome."""
        layer, filled = np.arange(len(replicas)), np.zeros_like(self.loads)
        for expert in self._heaviest_first(replicas):
            rank, place, found = self._claim_place(expert, filled)
            for stuck in np.flatnonzero(~found):
                rank[stuck], place[stuck] = self._make_room(layer[stuck], expert[stuck], filled[stuck])
            self._put(layer, rank, place, expert)

    def fill_around(self, owners: Ints, replicas: Ints, limits: Ints) -> None:
        """Likewise, but each expert's first replica is on its owner for good, and takes none of the slots.

        A welcome counts only up to the layer's limit. A replica without room is left out, and the others take its load.
        """
        layer, filled = np.arange(len(replicas)), np.zeros_like(self.loads)
        expert = np.arange(len(owners))
        self._holds[:, expert, owners] = True
        self._welcome[:, expert, self._cluster.nodes[owners]] -= 1
        np.add.at(self.loads.T, owners, self._weights[:, :-1].T)
        for expert in self._heaviest_first(replicas - 1):
            too_busy = self.loads > (limits - self._weights[layer, expert])[:, None]
            rank, place, found = self._claim_place(expert, filled, too_busy)
            self._put(layer[found], rank[found], place[found], expert[found])
        placed = self._holds[:, :-1].sum(2)
        for short in np.flatnonzero((placed < replicas).any(1)):
            self._weights[short, :-1] = self._weights[short, :-1] * replicas[short] // placed[short]
            self.loads[short] = self._weights[short] @ self._holds[short]

    def _heaviest_first(self, replicas: Ints) -> Ints:
        """[replicas, layers]: their experts."""
        order = np.argsort(-self._weights[:, :-1], axis=1, kind="stable")
        return np.repeat(order, np.take_along_axis(replicas, order, 1).ravel()).reshape(len(replicas), -1).T

    def _claim_place(self, expert: Ints, filled: Ints, shunned: Flags | bool = False) -> tuple[Ints, Ints, Flags]:
        """Each layer's rank and place, and whether there was one."""
        layer, (nodes, slots) = np.arange(len(expert)), self._cluster
        cost = self.loads + _LAST_RESORT * ((self._welcome[layer, expert] <= 0)[:, nodes] | shunned)
        cost[self._holds[layer, expert] | (filled == slots)] = _NEVER
        rank = cost.argmin(1)
        place, found = filled[layer, rank], cost[layer, rank] < _NEVER
        filled[layer, rank] += found
        return rank, place, found

    def _make_room(self, layer: Ints, expert: Ints, filled: Ints) -> tuple[Ints, Ints]:
        """Only ranks that hold the expert have room. A full one has more other experts than they, so one can move."""
        roomy = np.flatnonzero(filled < self._cluster.slots)[0]
        full = np.flatnonzero(~self._holds[layer, expert])[0]
        place = np.flatnonzero(~self._holds[layer, self.held[layer, full], roomy])[-1]
        self._put(layer, roomy, filled[roomy], self._take(layer, full, place))
        filled[roomy] += 1
        return full, place

    def improve(self, limits: Ints) -> None:
        """Swaps replicas to relieve each layer's busiest rank. Only above its limit may a swap cost locality."""
        least_gains = self.loads.sum(1) // (self._cluster.ranks * _PRECISION) + 1
        layer = np.arange(len(limits))
        while len(layer) > 0:
            layer = layer[self._swap(layer, limits[layer], least_gains[layer])]

    def _swap(self, layer: Ints, limits: Ints, least_gains: Ints) -> Flags:
        """Returns which of the layers had a swap to make."""
        nodes, places = self._cluster.nodes, self.held.shape[2]
        each, loads = np.arange(len(layer)), self.loads[layer]
        busiest, top = loads.argmax(1), loads.max(1)
        offered = np.arange(0, places, -(-places // _MOST_OFFERED))
        # The axes are the layer, the busiest rank's replica that leaves, and every replica that could take its place.
        at, here = layer[:, None, None], busiest[:, None, None]
        there = np.repeat(np.arange(self._cluster.ranks), places)
        leaving = self.held[layer, busiest][:, offered, None]
        coming = self.held[layer].reshape(len(layer), 1, -1)

        moved = self._weights[at, leaving] - self._weights[at, coming]
        gains = np.minimum(moved, (top[:, None] - loads)[:, None, there] - moved)
        gains *= ~(self._holds[at[..., 0], leaving[..., 0]][..., there] | self._holds[at, coming, here])
        every_node = np.arange(self._welcome.shape[2])
        strayed = self._strayed(at, leaving, nodes[here], every_node)[..., nodes[there]]
        strayed += self._strayed(at, coming, nodes[there], nodes[here])
        gains, strayed = gains.reshape(len(layer), -1), strayed.reshape(len(layer), -1)
        helps = gains >= least_gains[:, None]
        free = helps & (strayed <= 0)

        # Swaps within a node cannot help if all of it is over the limit.
        same_node = nodes == nodes[busiest, None]
        node_is_over = (loads * same_node).sum(1) > limits * same_node.sum(1)
        may_stray = (top > limits) & (node_is_over | ~free.any(1))
        allowed = np.where(may_stray[:, None], helps, free)
        # A swap moves two replicas for one gain, so what strays counts half.
        best = np.where(allowed, gains - strayed // 2, -_NEVER).argmax(1)
        swaps: Flags = allowed[each, best]

        mine, rank, place = np.unravel_index(best[swaps], (len(offered), self._cluster.ranks, places))
        one, other = (layer[swaps], busiest[swaps], offered[mine]), (layer[swaps], rank, place)
        left, came = self._take(*one), self._take(*other)
        self._put(*one, came)
        self._put(*other, left)
        return swaps

    def _strayed(self, layer: Ints, expert: Ints, old_node: Ints, new_node: Ints) -> Ints:
        """How much more load is where it is not welcome, once a replica has moved."""
        strays = (self._welcome[layer, expert, new_node] <= 0) & (old_node != new_node)
        returns = (self._welcome[layer, expert, old_node] < 0) & (old_node != new_node)
        change: Ints = self._weights[layer, expert] * (strays.astype(np.int64) - returns)
        return change

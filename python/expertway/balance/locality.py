"""How many replicas of each expert are welcome on each node. Any more than that cause traffic between nodes."""

import numpy as np

from expertway.balance.cluster import Cluster, Ints


def near_senders(replicas: Ints, cluster: Cluster) -> Ints:
    """[layers, experts, nodes]: as many as the node's own tokens have use for."""
    return -(-replicas[..., None] * cluster.node_ranks // cluster.ranks)


def near_group(replicas: Ints, homes: Ints, cluster: Cluster) -> Ints:
    """[layers, experts, nodes]: all of them where the expert's group is, so that a token visits few nodes."""
    return np.where(homes[..., None] == np.arange(len(cluster.node_ranks)), replicas[..., None], 0)


def group_homes(loads: Ints, groups: int, cluster: Cluster) -> Ints:
    """[layers, experts]: a node for each expert. A group is split only if no node has room for all of it."""
    layers, experts = loads.shape
    layer, size = np.arange(layers), experts // groups
    room = np.tile(-(-experts * cluster.node_slots // cluster.slots.sum()), (layers, 1))
    node_loads = np.zeros_like(room)
    homes = np.empty_like(loads)
    by_group = loads.reshape(layers, groups, size)
    for group in np.argsort(-by_group.sum(2), axis=1, kind="stable").T:
        members = by_group[layer, group]
        node = np.full(layers, -1)
        for member in range(size):
            # The nodes that take the most of what is left of the group, and of those the idlest.
            taken = np.minimum(room, size - member)
            per_rank = (node_loads + members[:, member:].sum(1, keepdims=True)) // cluster.node_ranks
            idlest = np.where(taken == taken.max(1, keepdims=True), per_rank, per_rank.max() + 1).argmin(1)
            node = np.where((node < 0) | (room[layer, node] == 0), idlest, node)
            homes[layer, group * size + member] = node
            room[layer, node] -= 1
            node_loads[layer, node] += members[:, member]
    return homes

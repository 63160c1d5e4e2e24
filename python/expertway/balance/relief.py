"""Relieves busy ranks with replicas, while every expert stays with its owner. The cluster's slots are spare ones."""

import numpy as np

from expertway.balance import locality
from expertway.balance.cluster import Cluster, Ints
from expertway.balance.packing import Packing
from expertway.balance.placement import Placement, tolerated

_TRIALS = 16  # Numbers of replicas to try, since a replica loads one rank as it relieves another.


def relieve(loads: Ints, owners: Ints, cluster: Cluster, tolerance: float) -> Placement:
    """Weights travel to each replica, so within the tolerance there are few, and they are on their owners' nodes."""
    trials = _replica_counts(loads, owners, cluster)
    anywhere = [_pack(loads, replicas, owners, cluster, np.zeros(len(loads), np.int64)) for replicas in trials]
    limits = tolerated(np.min([each.busiest for each in anywhere], 0), tolerance)
    fewest = np.argmax([each.busiest <= limits for each in anywhere], 0)
    held, busiest = (np.stack(field)[fewest, np.arange(len(loads))] for field in zip(*anywhere, strict=True))
    for trial in np.unique(fewest):
        layer = np.flatnonzero(fewest == trial)
        near = _pack(loads[layer], trials[trial][layer], owners, cluster, limits[layer])
        fits = near.busiest <= limits[layer]
        held[layer[fits]], busiest[layer[fits]] = near.held[fits], near.busiest[fits]
    return Placement(held, busiest)


def _replica_counts(loads: Ints, owners: Ints, cluster: Cluster) -> list[Ints]:
    """[layers, experts] each, from no slot in use to all. A slot splits what most relieves the busiest owner."""
    layer, replicas = np.arange(len(loads)), np.ones_like(loads)
    slots = min(int(cluster.slots.sum()), len(owners) * (cluster.ranks - 1))
    own_loads = np.zeros((len(loads), cluster.ranks), dtype=np.int64)
    np.add.at(own_loads.T, owners, loads.T)
    trials = [replicas.copy()]
    for used in range(1, slots + 1):
        claims = np.where(replicas < cluster.ranks, own_loads[:, owners], -1)
        gains = loads // replicas - loads // (replicas + 1)
        chosen = np.where(claims == claims.max(1, keepdims=True), gains, -1).argmax(1)
        replicas[layer, chosen] += 1
        own_loads[layer, owners[chosen]] -= gains[layer, chosen]
        if used * _TRIALS % slots < _TRIALS:
            trials.append(replicas.copy())
    return trials


def _pack(loads: Ints, replicas: Ints, owners: Ints, cluster: Cluster, limits: Ints) -> Placement:
    """A replica leaves its owner's node only for the sake of the limit."""
    packing = Packing(loads // replicas, locality.near_group(replicas, cluster.nodes[owners], cluster), cluster)
    packing.fill_around(owners, replicas, limits)
    packing.improve(limits)
    return Placement(packing.held, packing.loads.max(1))

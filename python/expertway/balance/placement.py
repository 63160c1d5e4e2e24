"""Decides how many replicas each expert gets, and where. It counts in integers, so every machine gets one answer."""

from typing import NamedTuple

import numpy as np

from expertway.balance import locality
from expertway.balance.cluster import Cluster, Flags, Ints
from expertway.balance.packing import Packing


class Placement(NamedTuple):
    held: Ints
    """[layers, ranks, most slots]: experts, and -1 where a rank has a slot less."""
    busiest: Ints
    """[layers]: the largest load of a rank."""


def place(loads: Ints, cluster: Cluster, groups: int | None, tolerance: float) -> tuple[Placement, Flags]:
    """Also returns the layers in which every node holds all experts, and serves only its own tokens."""
    shared = _place_once(loads, cluster, groups, tolerance)
    if len(cluster.node_slots) == 1 or cluster.node_slots.min() < loads.shape[1]:
        return shared, np.zeros(len(loads), dtype=np.bool_)
    apart = _place_on_each_node(loads, cluster, tolerance)
    chosen = apart.busiest <= tolerated(shared.busiest, tolerance)
    shared.held[chosen], shared.busiest[chosen] = apart.held[chosen], apart.busiest[chosen]
    return shared, chosen


def tolerated(loads: Ints, tolerance: float) -> Ints:
    # No rank can have 128 times the mean, and a cap keeps infinity out of the integers.
    return loads + (loads * min(tolerance, 128)).astype(np.int64)


def _place_on_each_node(loads: Ints, cluster: Cluster, tolerance: float) -> Placement:
    held = np.full((len(loads), cluster.ranks, cluster.slots.max()), -1)
    busiest = np.zeros(len(loads), dtype=np.int64)
    known: dict[bytes, Placement] = {}
    for node, ranks in enumerate(cluster.node_ranks):
        members = cluster.nodes == node
        slots = cluster.slots[members]
        if slots.tobytes() not in known:
            known[slots.tobytes()] = _place_once(loads, Cluster.of(cluster.nodes[members], slots), None, tolerance)
        own = known[slots.tobytes()]
        held[:, members, : slots.max()] = own.held
        busiest = np.maximum(busiest, own.busiest * ranks // cluster.ranks)
    return Placement(held, busiest)


def _place_once(loads: Ints, cluster: Cluster, groups: int | None, tolerance: float) -> Placement:
    """Spare slots go to the busiest experts. If that packs badly, some may do better as fillers beside heavy ones."""
    spare = int(cluster.slots.sum()) - loads.shape[1]
    homes = None if groups is None else locality.group_homes(loads, groups, cluster)
    replicas = _count_replicas(loads, spare, 0, cluster.ranks)
    floor = np.maximum(loads.sum(1) // cluster.ranks, (loads // replicas).max(1))
    limits = tolerated(floor, tolerance)
    best = _pack(loads, replicas, homes, cluster, limits)
    for fillers in sorted({-(-spare // part) for part in (8, 4, 2, 1)} - {0}):
        layer = np.flatnonzero(best.busiest > limits)
        replicas = _count_replicas(loads[layer], spare, fillers, cluster.ranks)
        hopeful = (loads[layer] // replicas).max(1) < best.busiest[layer]
        if not hopeful.any():
            break
        layer, replicas = layer[hopeful], replicas[hopeful]
        other = _pack(loads[layer], replicas, None if homes is None else homes[layer], cluster, limits[layer])
        better = other.busiest < best.busiest[layer]
        best.held[layer[better]], best.busiest[layer[better]] = other.held[better], other.busiest[better]
    return best


def _count_replicas(loads: Ints, spare: int, fillers: int, most: int) -> Ints:
    """Each spare slot splits the expert whose replicas are heaviest, but the last `fillers` split the lightest."""
    layer, replicas = np.arange(len(loads)), np.ones_like(loads)
    for sign, steps in ((1, spare - fillers), (-1, fillers)):
        claims = np.where(replicas < most, sign * (loads // replicas), np.iinfo(np.int64).min)
        for _ in range(steps):
            chosen = layer, claims.argmax(1)
            replicas[chosen] += 1
            claim = sign * (loads[chosen] // replicas[chosen])
            claims[chosen] = np.where(replicas[chosen] < most, claim, np.iinfo(np.int64).min)
    return replicas


def _pack(loads: Ints, replicas: Ints, homes: Ints | None, cluster: Cluster, limits: Ints) -> Placement:
    welcome = (
        locality.near_senders(replicas, cluster) if homes is None else locality.near_group(replicas, homes, cluster)
    )
    packing = Packing(loads // replicas, welcome, cluster)
    packing.fill(replicas)
    packing.improve(limits)
    return Placement(packing.held, packing.loads.max(1))

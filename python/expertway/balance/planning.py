"""The planner's interface: it checks the arguments, and numbers slots as an exchange does."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from expertway._native import InvalidArgumentError, expert_range
from expertway.balance.cluster import Cluster, Flags, Ints
from expertway.balance.maps import Replicas
from expertway.balance.placement import place
from expertway.balance.relief import relieve

_BUSIEST = 1 << 30  # Loads are scaled so that each layer's busiest expert has this.


@dataclass(frozen=True, eq=False)
class Plan:
    """Where the experts go. Its tensors are on the CPU, and have a first dimension of layers if the loads had one."""

    held: Tensor
    """int64 [slots]: the logical expert in each slot, or -1 if it stays empty."""
    imbalance: Tensor
    """float64: the busiest rank's load over the mean, for the loads that were planned for."""
    experts: int
    """The logical ones."""
    nodes: tuple[int, ...]
    _nodes_apart: Flags = field(repr=False)

    def held_by(self, rank: int) -> Tensor:
        """int64 [local experts]: `held` for one rank's slots."""
        return self.held[..., slice(*expert_range(self.held.shape[-1], len(self.nodes), self._checked(rank)))]

    def map_for(self, rank: int, *, masked: Tensor | Sequence[int] | None = None, prefer_local: bool = True) -> Tensor:
        """int32 [experts, width]: that rank's `expert_map`. Its shape depends only on the experts, slots and ranks.

        Args:
            rank: The one that dispatches.
            masked: What `Exchange.masked` gives. The map leaves out those ranks' replicas.
            prefer_local: Uses nearby replicas where that keeps the loads even, given that ranks send alike. False
                sends to all replicas equally, whatever the ranks send.
        """
        nodes = np.array(self.nodes)
        if masked is not None:
            flags = _as_array("masked", masked)
            if flags.shape != nodes.shape:
                raise InvalidArgumentError(f"masked has shape {list(flags.shape)}; expected [ranks] = [{len(nodes)}]")
            nodes[flags != 0] = -1
        if nodes[self._checked(rank)] < 0:
            raise InvalidArgumentError(f"rank is {rank}, which is absent or masked, and so has no map")
        slots = self.held.shape[-1]
        held, owners = self.held.numpy().reshape(-1, slots), _owners(slots, len(nodes))
        width = min(slots - self.experts + 1, len(nodes))

        maps = np.empty((len(held), self.experts, width), dtype=np.int32)
        # A node that has lost a rank needs the others after all.
        apart = self._nodes_apart & (prefer_local and tuple(nodes) == self.nodes)
        for layers, usable in ((~apart, nodes), (apart, np.where(nodes == nodes[rank], 0, -1))):
            if layers.any():
                replicas = Replicas(held[layers], self.experts, owners, _renumbered(usable))
                maps[layers] = replicas.local_map(rank, width) if prefer_local else replicas.even_map(width)
        return torch.from_numpy(maps).reshape(*self.held.shape[:-1], self.experts, width)

    def _checked(self, rank: int) -> int:
        if not 0 <= _as_integer("rank", rank) < len(self.nodes):
            raise InvalidArgumentError(f"rank is {rank}; expected 0 to {len(self.nodes) - 1}")
        return rank


def plan(
    loads: Tensor | Sequence[float] | Sequence[Sequence[float]],
    slots: int,
    nodes: Sequence[int],
    *,
    groups: int | None = None,
    tolerance: float = 0.02,
) -> Plan:
    """Places the experts so that the busiest rank has little to do. Equal arguments give equal plans on all ranks.

    Args:
        loads: [experts] or [layers, experts], in any unit.
        slots: Over all ranks: the exchange's `experts`.
        nodes: Each rank's node, or -1 if it is absent: `exchange.nodes`.
        groups: For a router that limits each token to a few of this many runs of experts. Each is kept on one node.
        tolerance: The share by which the busiest rank's load may grow for the sake of less traffic between nodes.
    """
    given = _checked_loads(loads)
    experts, slots, node_of = given.shape[-1], _as_integer("slots", slots), _checked_nodes(nodes)
    if groups is not None and (_as_integer("groups", groups) < 1 or experts % groups != 0):
        raise InvalidArgumentError(f"groups is {groups}; expected a divisor of the {experts} experts")
    _check_tolerance(tolerance)
    if slots < experts:
        raise InvalidArgumentError(f"slots is {slots}; expected at least one for each of the {experts} experts")
    owners, present = _owners(slots, len(node_of)), np.flatnonzero(node_of >= 0)
    # A second replica on one rank would only take memory.
    usable = np.minimum(np.bincount(owners, minlength=len(node_of))[present], experts)
    if usable.sum() < experts:
        raise InvalidArgumentError(
            f"the {len(present)} ranks that are present have {usable.sum()} of the {slots} slots, for {experts} experts"
        )

    scaled = _scaled(given.reshape(-1, experts))
    placement, nodes_apart = place(scaled, Cluster.of(node_of[present], usable), groups, tolerance)
    held = np.full((len(scaled), slots), -1)
    for rank, count, own in zip(present, usable, placement.held.swapaxes(0, 1), strict=True):
        held[:, np.flatnonzero(owners == rank)[:count]] = np.sort(own[:, :count])
    return _as_plan(given.shape, held, placement.busiest / scaled.sum(1), node_of, nodes_apart)


def plan_replicas(
    loads: Tensor | Sequence[float] | Sequence[Sequence[float]],
    spare: int,
    nodes: Sequence[int],
    *,
    tolerance: float = 0.02,
) -> Plan:
    """Like `plan`, but no expert leaves its owner. A rank's slots hold its own experts in order, and then replicas.

    Args:
        spare: Each rank's slots for replicas. Those that would not help stay empty.
        nodes: Each rank's node. None may be absent.
        tolerance: The share by which the busiest rank's load may grow for the sake of fewer replicas, and of keeping
            them on their owners' nodes.
    """
    given, node_of = _checked_loads(loads), _checked_nodes(nodes)
    experts, ranks = given.shape[-1], len(node_of)
    _check_tolerance(tolerance)
    if _as_integer("spare", spare) < 1:
        raise InvalidArgumentError(f"spare is {spare}; expected 1 or more")
    if node_of.min() < 0:
        raise InvalidArgumentError(f"nodes is {nodes!r}, but every rank must be present to keep its experts")

    scaled, owners = _scaled(given.reshape(-1, experts)), _owners(experts, ranks)
    placement = relieve(scaled, owners, Cluster.of(node_of, np.full(ranks, spare)), tolerance)
    held = np.full((len(scaled), experts + ranks * spare), -1)
    own = np.arange(experts) + owners * spare
    held[:, own] = np.arange(experts)
    held[:, np.delete(np.arange(held.shape[1]), own)] = placement.held.reshape(len(scaled), -1)
    return _as_plan(given.shape, held, placement.busiest / scaled.sum(1), node_of, np.zeros(len(scaled), np.bool_))


def _as_plan(shape: tuple[int, ...], held: Ints, busiest_share: NDArray[Any], nodes: Ints, nodes_apart: Flags) -> Plan:
    """`shape` is that of the loads."""
    return Plan(
        torch.from_numpy(held).reshape(*shape[:-1], -1),
        torch.from_numpy(busiest_share * np.count_nonzero(nodes >= 0)).reshape(shape[:-1]),
        shape[-1],
        tuple(nodes.tolist()),
        nodes_apart,
    )


def _owners(slots: int, ranks: int) -> Ints:
    return np.repeat(np.arange(ranks), [len(range(*expert_range(slots, ranks, rank))) for rank in range(ranks)])


def _renumbered(nodes: Ints) -> Ints:
    return np.where(nodes < 0, -1, np.unique(nodes, return_inverse=True)[1])


def _scaled(loads: NDArray[np.float64]) -> Ints:
    """A little is added, so that idle experts still spread evenly, and a layer without loads counts as even."""
    most = loads.max(1, keepdims=True)
    shares = np.divide(loads, most, out=np.ones_like(loads), where=most > 0)
    scaled: Ints = (shares * _BUSIEST).astype(np.int64) + 128
    return scaled


def _as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} is {value!r}; expected an integer") from None


def _as_array(name: str, values: Any) -> NDArray[np.float64]:
    try:
        return np.array(values.detach().cpu().double().numpy() if isinstance(values, Tensor) else values, np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is not an array of numbers: {error}") from None


def _check_tolerance(tolerance: float) -> None:
    if not tolerance >= 0:
        raise InvalidArgumentError(f"tolerance is {tolerance}; expected 0 or more")


def _checked_loads(loads: Any) -> NDArray[np.float64]:
    given = _as_array("loads", loads)
    if given.ndim not in (1, 2) or given.size == 0:
        raise InvalidArgumentError(f"loads has shape {list(given.shape)}; expected [experts] or [layers, experts]")
    if len(bad := np.argwhere(~np.isfinite(given) | (given < 0))) > 0:
        raise InvalidArgumentError(f"loads{bad[0].tolist()} is {given[tuple(bad[0])]}; expected a finite 0 or more")
    return given


def _checked_nodes(nodes: Sequence[int]) -> Ints:
    given = _as_array("nodes", nodes)
    if given.ndim != 1 or not np.all((given >= -1) & (given == np.floor(given))) or np.all(given < 0):
        raise InvalidArgumentError(
            f"nodes is {nodes!r}; expected each rank's node or -1, and at least one rank present"
        )
    return given.astype(np.int64)

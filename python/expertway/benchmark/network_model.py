"""A model, not a measurement, of dispatch and combine on a cluster."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy

ASSUMPTIONS = """\
Routing is uniform and no rank is late. Each rank has one NIC that runs at its line rate in both directions, on a fabric
with no congestion. Credits never stall a sender. Work within the node takes what was measured for 8 ranks sharing one
H200, with no NVLink, at any group size, plus what the kernels that cross nodes add to each call and round. It overlaps
the wire only between rounds. A real run is likely to be slower.
"""

Direction = Literal["dispatch", "combine"]
DIRECTIONS: tuple[Direction, ...] = ("dispatch", "combine")
SCALE_BLOCK = 128

# By tokens per rank: the `grouped`, 8 x 16 rows of docs/benchmarks.md, whose shape is the default one.
LOCAL_US: dict[int, dict[Direction, float]] = {
    8: {"dispatch": 11.7, "combine": 22.9 - 11.7},
    128: {"dispatch": 30.0, "combine": 111.5 - 30.0},
    4096: {"dispatch": 896, "combine": 2897 - 896},
}


@dataclass(frozen=True)
class Shape:
    """Nodes are equal, and so are the ranks' shares of the experts. Combine moves BF16."""

    ranks: int
    tokens: int
    relay: bool = True
    ranks_per_node: int = 8
    hidden: int = 7168
    experts: int = 256
    topk: int = 8
    fp8: bool = True
    # Those of 32 SMs with the default buffers.
    dispatch_round_tokens: int = 512
    combine_round_tokens: int = 64

    def __post_init__(self) -> None:
        if self.ranks % self.ranks_per_node or self.experts % self.ranks:
            raise ValueError(f"nodes must divide the ranks evenly, and ranks the experts: {self}")

    @property
    def site_ranks(self) -> int:
        """A site is what gets one copy of a token: a remote node in relay mode, or else a remote rank."""
        return self.ranks_per_node if self.relay else 1

    @property
    def sites(self) -> int:
        return (self.ranks - self.ranks_per_node) // self.site_ranks

    def row_bytes(self, direction: Direction) -> int:
        """With its scales."""
        fp8 = self.fp8 and direction == "dispatch"
        return self.hidden + 4 * math.ceil(self.hidden / SCALE_BLOCK) if fp8 else 2 * self.hidden

    def round_tokens(self, direction: Direction) -> int:
        return self.dispatch_round_tokens if direction == "dispatch" else self.combine_round_tokens

    def rounds(self, direction: Direction) -> int:
        return math.ceil(self.tokens / self.round_tokens(direction))


@dataclass(frozen=True)
class Costs:
    """The first and the kernels' times are measured, on an H100. The others are guesses for InfiniBand."""

    gpu_to_proxy_us: float = 3
    acknowledged_write_us: float = 6
    signal_us: float = 4
    per_write_us: float = 1  # The proxy's work on a write and its signal, which is not taken to overlap the wire.
    gigabytes_per_second: float = 50
    kernel_call_us: float = 15
    kernel_round_us: float = 26


class Traffic(NamedTuple):
    """Of one rank in one direction. Each write is followed by one signal."""

    bytes: float
    writes: int


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def chance_of_any(some: int, experts: int, topk: int) -> float:
    """That a token chooses at least one of `some` experts."""
    return 1 - math.comb(experts - some, topk) / math.comb(experts, topk)


def expected_slots(shape: Shape) -> float:
    """How many pairs of a rank's token and a site that it chose there are, on average."""
    site_experts = shape.experts // shape.ranks * shape.site_ranks
    return shape.tokens * shape.sites * chance_of_any(site_experts, shape.experts, shape.topk)


def expected_traffic(shape: Shape, direction: Direction, slots: float | None = None) -> Traffic:
    """Exact if `slots` is counted from real routing. Combine's parcels are those that the rank gets back."""
    if direction == "dispatch":
        manifest = round_up(4 * (16 + shape.experts + shape.ranks), 16)
        slot = round_up(shape.row_bytes(direction) + 4 * shape.topk, 128) + round_up(8 * shape.topk, 16)
    else:
        manifest, slot = 64, round_up(shape.row_bytes(direction), 128)
    rounds = shape.rounds(direction)
    directories = rounds * round_up(4 * shape.round_tokens(direction), 128)
    slot_bytes = slot * (expected_slots(shape) if slots is None else slots)
    return Traffic(shape.sites * (manifest + directories) + slot_bytes, shape.sites * (1 + rounds))


def wire_us(traffic: Traffic, costs: Costs) -> float:
    return traffic.bytes / costs.gigabytes_per_second / 1e3


def modelled_us(shape: Shape, direction: Direction, local_us: float, costs: Costs) -> float:
    if shape.sites == 0:
        return local_us
    traffic = expected_traffic(shape, direction)
    latency_us = costs.gpu_to_proxy_us + costs.acknowledged_write_us + costs.signal_us + costs.kernel_call_us
    local_us += shape.rounds(direction) * costs.kernel_round_us
    shorter, longer = sorted([local_us, wire_us(traffic, costs) + traffic.writes * costs.per_write_us])
    # A pipeline of two stages hides all but one round of the shorter.
    return latency_us + longer + shorter / max(1, shape.rounds(direction))


def within_node_us(shape: Shape, direction: Direction) -> float:
    """The measured times, interpolated by the bytes of the experts' rows, and in proportion beyond the largest."""

    def moved(each: Shape) -> int:
        return each.tokens * each.topk * each.row_bytes(direction)

    sizes = [moved(Shape(ranks=8, tokens=tokens)) for tokens in LOCAL_US]
    times = [each[direction] for each in LOCAL_US.values()]
    return float(numpy.interp(moved(shape), sizes, times)) * max(1, moved(shape) / sizes[-1])


def with_rounds_for_its_rows(shape: Shape) -> Shape:
    """Rounds have about as many bytes as with the default rows, in a power of two of tokens."""
    default = Shape(ranks=8, tokens=shape.tokens)

    def tokens(direction: Direction) -> int:
        fitting = default.round_tokens(direction) * default.row_bytes(direction) // shape.row_bytes(direction)
        return 1 << max(0, fitting.bit_length() - 1)

    return replace(shape, dispatch_round_tokens=tokens("dispatch"), combine_round_tokens=tokens("combine"))

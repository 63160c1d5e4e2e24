"""A MODEL, not a measurement, of dispatch plus combine across nodes, beside figures that others have published.

Routing is uniform and no rank is late. Each rank has one NIC that runs at its line rate in both directions, on a fabric
with no congestion. Credits never stall a sender. Work within the node takes what was measured for 8 ranks sharing one
H200, with no NVLink, at any group size, and overlaps the wire only between rounds. A real run is likely to be slower.
"""

import argparse
import math
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

Direction = Literal["dispatch", "combine"]
DIRECTIONS: tuple[Direction, ...] = ("dispatch", "combine")
RANKS = (16, 32, 64, 128, 256)
SCALE_BLOCK = 128

# By tokens per rank: the `grouped`, 8 x 16 rows of docs/benchmarks.md.
LOCAL_US: dict[int, dict[Direction, float]] = {
    128: {"dispatch": 30.0, "combine": 111.5 - 30.0},
    4096: {"dispatch": 896, "combine": 2897 - 896},
}

# Dispatch plus combine in microseconds, by tokens per rank, for the first few of RANKS.
PUBLISHED_US: dict[int, dict[str, tuple[int, ...]]] = {
    128: {
        "DeepEP V1, CX7 [1]": (313, 428, 487, 561, 554),
        "pplx-garden, CX7 [2]": (296, 420, 497),
        "pplx-garden, EFA [2]": (456, 564, 658),
        "UCCL-EP, EFA [3]": (526, 776),
        "DeepEP V2, EFA [3]": (471, 836),
    },
    4096: {
        "DeepEP V1, CX7 [2]": (4346, 7246, 10994),
        "pplx-garden, EFA [2]": (8576, 12891, 15114),
        "UCCL-EP, EFA [3]": (5269, 8089),
        "DeepEP V2, EFA [3]": (2658, 6623),
    },
}
SOURCES = """\
[1] deepseek-ai/DeepEP, `docs/legacy.md` (H800). [2] perplexityai/pplx-garden, `docs/fabric-lib.md`.
[3] awslabs/awsome-distributed-ai, `ep-backend-comparison/RESULTS.md` (B200, runs of 2026-09-01)."""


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
    dispatch_round_tokens: int = 128
    combine_round_tokens: int = 32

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

    def round_tokens(self, direction: Direction) -> int:
        return self.dispatch_round_tokens if direction == "dispatch" else self.combine_round_tokens

    def rounds(self, direction: Direction) -> int:
        return math.ceil(self.tokens / self.round_tokens(direction))


@dataclass(frozen=True)
class Costs:
    """Of the times only the first is measured, on an H100. The others are guesses for InfiniBand; EFA is slower."""

    gpu_to_proxy_us: float = 3
    acknowledged_write_us: float = 6
    signal_us: float = 4
    per_write_us: float = 1  # The proxy's work on a write and its signal, which is not taken to overlap the wire.
    gigabytes_per_second: float = 50


class Traffic(NamedTuple):
    """Of one rank in one direction. Each write is followed by one signal."""

    bytes: float
    writes: int


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def expected_slots(shape: Shape) -> float:
    """How many pairs of a rank's token and a site that it chose there are, on average."""
    elsewhere = shape.experts - shape.experts // shape.ranks * shape.site_ranks
    return shape.tokens * shape.sites * (1 - math.comb(elsewhere, shape.topk) / math.comb(shape.experts, shape.topk))


def expected_traffic(shape: Shape, direction: Direction, slots: float | None = None) -> Traffic:
    """Exact if `slots` is counted from real routing. Combine's parcels are those that the rank gets back."""
    if direction == "dispatch":
        manifest = round_up(4 * (16 + shape.experts + shape.ranks), 16)
        row = shape.hidden + 4 * math.ceil(shape.hidden / SCALE_BLOCK) if shape.fp8 else 2 * shape.hidden
        slot = round_up(row + 4 * shape.topk, 128) + round_up(8 * shape.topk, 16)
    else:
        manifest, slot = 64, round_up(2 * shape.hidden, 128)
    rounds = shape.rounds(direction)
    directories = rounds * round_up(4 * shape.round_tokens(direction), 128)
    slot_bytes = slot * (expected_slots(shape) if slots is None else slots)
    return Traffic(shape.sites * (manifest + directories) + slot_bytes, shape.sites * (1 + rounds))


def wire_us(traffic: Traffic, costs: Costs) -> float:
    return traffic.bytes / costs.gigabytes_per_second / 1e3


def modelled_us(shape: Shape, direction: Direction, local_us: float, costs: Costs) -> float:
    traffic = expected_traffic(shape, direction)
    latency_us = costs.gpu_to_proxy_us + costs.acknowledged_write_us + costs.signal_us
    shorter, longer = sorted([local_us, wire_us(traffic, costs) + traffic.writes * costs.per_write_us])
    # A pipeline of two stages hides all but one round of the shorter.
    return latency_us + longer + shorter / max(1, shape.rounds(direction))


def table(tokens: int, costs: Costs) -> str:
    published = PUBLISHED_US[tokens]
    own = [f"{mode}: {what}" for mode in ("Relay", "Direct") for what in ("MB", "writes", "wire", "**model**")]
    rows = [["Ranks", *own, *published]]
    rows.append(["---"] * len(rows[0]))
    for index, ranks in enumerate(RANKS):
        row = [str(ranks)]
        for shape in (Shape(ranks, tokens, relay=True), Shape(ranks, tokens, relay=False)):
            out, back = (expected_traffic(shape, direction) for direction in DIRECTIONS)
            both = Traffic(out.bytes + back.bytes, out.writes + back.writes)
            total_us = sum(modelled_us(shape, each, LOCAL_US[tokens][each], costs) for each in DIRECTIONS)
            row += [f"{both.bytes / 1e6:.1f}", str(both.writes), f"{wire_us(both, costs):.0f}", f"**{total_us:.0f}**"]
        rows.append(row + [str(times[index]) if index < len(times) else "" for times in published.values()])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=Costs.__doc__)
    for name, default in asdict(Costs()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default, help=f"default: {default}")
    costs = Costs(**vars(parser.parse_args()))

    print(__doc__)
    print("8 ranks per node, hidden 7168, top-8 of 256 experts, FP8 dispatch, BF16 combine. Times are microseconds.")
    print(f"Assumed: {', '.join(f'`{name}` {value:g}' for name, value in asdict(costs).items())}.")
    print(Costs.__doc__)
    for tokens, local_us in LOCAL_US.items():
        print(f"\n{tokens} tokens per rank, with {sum(local_us.values()):g} us within the node:\n")
        print(table(tokens, costs))
    print("\nMB and writes are per rank. The columns with a source are measurements, by others and on other machines.")
    print(SOURCES)


if __name__ == "__main__":
    main()

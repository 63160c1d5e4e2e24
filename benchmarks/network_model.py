"""A MODEL, not a measurement, of dispatch plus combine across nodes, beside figures that others have published."""

import argparse
import math
from dataclasses import asdict

from expertway.benchmark.network_model import (
    ASSUMPTIONS,
    DIRECTIONS,
    LOCAL_US,
    Costs,
    Shape,
    Traffic,
    expected_traffic,
    modelled_us,
    wire_us,
)

RANKS = (16, 32, 64, 128, 256)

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

    print(f"{__doc__}\n\n{ASSUMPTIONS}")
    print("8 ranks per node, hidden 7168, top-8 of 256 experts, FP8 dispatch, BF16 combine. Times are microseconds.")
    print(f"Assumed: {', '.join(f'`{name}` {value:g}' for name, value in asdict(costs).items())}.")
    print(Costs.__doc__)
    for tokens in PUBLISHED_US:
        print(f"\n{tokens} tokens per rank, with {sum(LOCAL_US[tokens].values()):g} us within the node:\n")
        print(table(tokens, costs))
    print("\nMB and writes are per rank. The columns with a source are measurements, by others and on other machines.")
    print(SOURCES)


if __name__ == "__main__":
    main()

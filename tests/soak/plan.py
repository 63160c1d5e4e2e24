"""What a soak does. An episode is the life of one exchange, and follows from the seed and its number alone."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from support.cluster import ONE_NODE, Cluster
from support.pool import SMALLEST_WINDOW
from support.random_trip import random_trip
from support.trip import Trip

# Of tags, of their wipes, of batch ids, and of the call number itself.
WRAPS = (2**15, 2**16, 3 * 2**15, 2**31, 2**32, 2**63, 2**64)
RANK_COUNTS = (2, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 5, 6, 8)


class Recipe(NamedTuple):
    seed: int
    device: str
    links: tuple[str, ...]  # Empty keeps to one node.
    most_ranks: int
    burst: int
    timeout: float
    faults: bool
    carry_on: bool


class Call(NamedTuple):
    name: str  # "dispatch", "combine", "barrier" or, for either's second half, "receive".
    trip: int | None = None


class Mix(NamedTuple):
    """Trips whose calls interleave, and which are compared with the reference."""

    trips: list[Trip]
    replays: dict[int, int]  # The earlier trip whose routing a trip reuses.
    calls: list[Call]


class Burst(NamedTuple):
    """Quick trips of whole numbers, with no pause for the reference between them."""

    trips: int
    tokens: tuple[int, ...]
    hidden: int
    experts: int
    topk: int
    seed: int


@dataclass(frozen=True)
class Episode:
    name: str
    ranks: int
    cluster: Cluster
    variables: dict[str, str]
    config: dict[str, int | float | None]
    delay_chances: list[float]  # For each rank, before each call.
    steps: list[Mix | Burst]

    def __str__(self) -> str:
        return f"{self.ranks} ranks in {self.cluster}, with {self.config} and {self.variables}"


def plan_episode(recipe: Recipe, number: int) -> Episode:
    name = f"{recipe.seed}/{number}"
    generator = random.Random(name)
    choose = generator.choice
    ranks = min(choose(RANK_COUNTS), recipe.most_ranks)
    cluster = _cluster(generator, ranks, recipe.links)
    config = {
        "timeout": recipe.timeout,
        "sms": choose((1, 2, 5, 8) if recipe.device == "cuda" else (1, 1, 1, 2, 3)),
        "window_bytes": choose((1, 1, 2, 5, 32)) * SMALLEST_WINDOW[recipe.device],
        "network_bytes": choose((2 << 20, 3 << 20, 8 << 20, None)),
        "first_call": choose(WRAPS) - generator.randint(1, 40) if generator.random() < 0.9 else 0,
    }
    if recipe.carry_on:
        cluster = replace(cluster, mode="direct")
        config |= {"carry_on": True, "network_bytes": choose((4 << 20, 8 << 20, None))}
    variables = {
        "EXPERTWAY_PROXY_THREADS": str(choose((1, 1, 1, 2, 3))),
        "MOCK_FABRIC_SEED": str(generator.randrange(1 << 16)),
    }
    delay_chances = [choose((0, 0, 0.05, 0.5)) for _ in range(ranks)]
    steps = [
        _burst(generator, ranks, recipe.burst) if recipe.burst and generator.random() < 0.2 else _mix(generator, ranks)
        for _ in range(6 if recipe.faults else 16)
    ]
    return Episode(name, ranks, cluster, variables, config, delay_chances, steps)


def _cluster(generator: random.Random, ranks: int, links: tuple[str, ...]) -> Cluster:
    if not links or generator.random() < 0.2:
        return ONE_NODE
    nodes = generator.randint(2, min(ranks, generator.choice((2, 2, 4))))
    # Every node has a rank, and the other ranks go anywhere.
    names = [*"abcd"[:nodes], *generator.choices("abcd"[:nodes], k=ranks - nodes)]
    generator.shuffle(names)
    layout = generator.choice((nodes, -nodes, "".join(names)))
    link = generator.choice((links[0], generator.choice(links)))
    return Cluster(layout, generator.choice(("relay", "relay", "direct")), link)


def _burst(generator: random.Random, ranks: int, trips: int) -> Burst:
    tokens = tuple(generator.randint(0, 16) for _ in range(ranks))
    hidden, experts, topk = generator.randint(1, 256), generator.randint(ranks, 40), generator.randint(1, 8)
    return Burst(trips, tokens, hidden, experts, topk, generator.randrange(2**30))


def _trip(generator: random.Random, ranks: int) -> Trip:
    # The largest batches stream through the smaller windows.
    most_tokens = generator.choices((4, 70, 600), (5, 14, 1))[0]
    tokens = tuple(generator.randint(0, generator.choice((4, most_tokens, most_tokens))) for _ in range(ranks))
    experts = generator.randint(ranks, generator.choice((8, 40, 300 if most_tokens <= 70 else 8)))
    topk = generator.randint(1, min(experts, 10))
    return random_trip(generator, tokens, _hidden(generator), experts, topk, generator.randrange(2**30))


def _hidden(generator: random.Random) -> int:
    return generator.choice((generator.randint(1, 400), generator.choice((8, 64, 128, 256, 512))))


def _replay(generator: random.Random, source: Trip) -> Trip:
    return replace(
        source,
        routing_seed=source.seed if source.routing_seed is None else source.routing_seed,
        seed=generator.randrange(2**30),
        hidden=_hidden(generator),
        split=generator.random() < 0.5,
        sms=generator.choice((None, 1, 3)),
    )


def _mix(generator: random.Random, ranks: int) -> Mix:
    trips, replays = [_trip(generator, ranks)], {}
    for index in range(1, generator.randint(1, 4)):
        if generator.random() < 0.3:
            replays[index] = generator.randrange(index)
        trips.append(_replay(generator, trips[replays[index]]) if index in replays else _trip(generator, ranks))
    return Mix(trips, replays, _interleave(generator, trips, replays))


def _interleave(generator: random.Random, trips: list[Trip], replays: dict[int, int]) -> list[Call]:
    """Any order in which a call is received before the call after next begins."""
    calls: list[Call] = []
    waiting = [Call(name, index) for index in range(len(trips)) for name in ("dispatch", "combine")]
    waiting += [Call("barrier")] * (generator.random() < 0.2)
    in_flight: dict[int, int] = {}  # For a trip, the calls that had begun before its own.
    begun = 0

    def ready(call: Call) -> bool:
        needed = call.trip if call.name == "combine" else replays.get(call.trip)
        return Call("dispatch", needed) not in waiting and needed not in in_flight

    while waiting or in_flight:
        choices = [Call("receive", trip) for trip in in_flight]
        if all(earlier == begun - 1 for earlier in in_flight.values()):
            choices += filter(ready, waiting)
        calls.append(call := generator.choice(choices))
        if call.name == "receive":
            del in_flight[call.trip]
            continue
        waiting.remove(call)
        if call.trip is not None and trips[call.trip].split:
            in_flight[call.trip] = begun
        begun += 1
    return calls

"""Runs random trips on ranks of this machine until a limit is reached or something goes wrong."""

import argparse
import itertools
import math
import random
import sys
import time
from contextlib import closing

import torch

import expertway
from soak.plan import Recipe
from soak.supervisor import SoakError, Supervisor
from support.cluster import MOCK_FABRIC

LINKS = ("tcp", "verbs", "efa", "cxi")
REPORT_SECONDS = 30.0


def _available_links() -> list[str]:
    if not expertway.built_with_network():
        return []
    return list(LINKS if MOCK_FABRIC.exists() else LINKS[:1])


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], type=str.lower, default="cpu")
    add("--seed", type=int, default=random.randrange(10**6), help="random by default")
    add("--seconds", type=float, help="begin no episode after this; 60 if no other limit is given")
    add("--trips", type=int, help="begin no episode after this many trips")
    add("--faults", type=int, help="kill or stop a rank in each episode, and end after this many")
    add("--carry-on", action="store_true", help="the exchanges mask a failed rank, and there are no bursts")
    add("--episode", type=int, help="run only this one; with another limit, start from it")
    add("--ranks", type=int, default=8, help="at most this many, from 2 to 8")
    add("--links", nargs="*", choices=LINKS, type=str.lower, default=_available_links(), help="none keeps to one node")
    add("--burst", type=int, default=20, help="quick trips in a row; more of them make more trips per second")
    add("--timeout", type=float, help="of the exchanges: 20 seconds, or 2 with faults")
    options = parser.parse_args(arguments)
    for name, least in (("seconds", 0), ("trips", 1), ("faults", 1), ("ranks", 2), ("burst", 0), ("timeout", 0.01)):
        if (value := getattr(options, name)) is not None and not value >= least:
            parser.error(f"--{name} is {value}; expected at least {least}")
    if missing := set(options.links) - set(_available_links()):
        parser.error(f"{min(missing)} needs a build with the network, and all but tcp need {MOCK_FABRIC}")
    if options.device == "cuda" and not (expertway.built_with_cuda() and torch.cuda.is_available()):
        parser.error("--device cuda needs a GPU, and a build with the kernels")
    if options.seconds is options.trips is options.faults is None:
        options.seconds = 60 if options.episode is None else 0
    return options


def _command(recipe: Recipe, episode: int) -> str:
    return (
        f"python -m soak --device {recipe.device} --seed {recipe.seed} --episode {episode} --ranks {recipe.most_ranks} "
        f"--burst {recipe.burst} --timeout {recipe.timeout:g}{' --faults 1' * recipe.faults}"
        f"{' --carry-on' * recipe.carry_on} " + " ".join(["--links", *recipe.links])
    )


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    faults = options.faults is not None
    timeout = options.timeout or (2 if faults else 20)
    burst = 0 if options.carry_on else options.burst
    recipe = Recipe(
        options.seed, options.device, tuple(options.links), options.ranks, burst, timeout, faults, options.carry_on
    )
    print(f"Seed {recipe.seed}, on {recipe.device}, over {', '.join(recipe.links) or 'no network'}", flush=True)
    began = reported = time.monotonic()
    status = 0
    with closing(Supervisor(recipe)) as soak:
        try:
            for episode in itertools.count(options.episode or 0):
                soak.run(episode)
                now = time.monotonic()
                if (
                    now - began >= (math.inf if options.seconds is None else options.seconds)
                    or soak.trips + soak.quick_trips >= (options.trips or math.inf)
                    or soak.verdicts.kinds.total() >= (options.faults or math.inf)
                ):
                    break
                if now - reported > REPORT_SECONDS:
                    reported = now
                    print(f"After {now - began:.0f} s:", *str(soak).splitlines()[:2], flush=True)
        except SoakError as error:
            print(f"FAILED: {error}\nTo repeat its trips, though not their timing: {_command(recipe, episode)}")
            status = 1
        except KeyboardInterrupt:
            status = 130
    print(f"In {time.monotonic() - began:.0f} s, {soak}")
    return status


if __name__ == "__main__":
    sys.exit(main())

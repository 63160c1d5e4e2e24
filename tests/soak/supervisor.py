"""Runs episodes on processes of this machine, and counts what they complete."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from expertway.launch import LocalRanks, RankError
from soak.board import open_board
from soak.faults import Fault, Strike, Verdicts, inflict, plan_fault, recovery_seconds
from soak.plan import Episode, Recipe, plan_episode
from soak.rank import play_episode

EPISODE_SECONDS = 120.0


class SoakError(Exception):
    """A wrong value, a hang, a crash, a leak, or an error without a cause."""


class Supervisor:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.episodes = self.trips = self.quick_trips = 0
        self.verdicts = Verdicts()
        self._ranks: LocalRanks | None = None

    def run(self, number: int) -> None:
        episode = plan_episode(self.recipe, number)
        fault = plan_fault(self.recipe, episode) if self.recipe.faults else None
        try:
            with TemporaryDirectory(prefix="expertway-soak-") as folder:
                self._run(episode, fault, Path(folder))
        except (AssertionError, RankError) as error:
            raise SoakError(f"{error}\nThe episode had {episode}" + (f", and {fault}" if fault else "")) from None
        self.episodes += 1

    def _run(self, episode: Episode, fault: Fault | None, folder: Path) -> None:
        recipe, ranks, board = self.recipe, self._processes(episode.ranks), open_board(folder, episode.ranks)
        deadline = EPISODE_SECONDS + recovery_seconds(recipe) + 0.1 * recipe.burst
        with ThreadPoolExecutor(1) as thread:
            arguments = (play_episode, episode, folder, recipe.faults)
            running = thread.submit(ranks.run, *arguments, ranks=episode.ranks, timeout=deadline)
            strike = inflict(recipe, fault, board, running.done) if fault else None
            error = running.exception()
        self.trips += int(board["trips"].min())
        self.quick_trips += int(board["quick_trips"].min())
        if error and not _is_only_the_kill(error, fault, strike):
            raise error
        if strike:
            self.verdicts.judge(recipe, episode, fault, strike, board)
            if fault.kind == "kill":
                ranks.close()  # The victim may have answered just before it died.
        else:
            assert not any(board["error"]), f"there was no fault, but the ranks raised {board['error']}"
            assert not any(board["masked"]), f"there was no fault, but the ranks masked {board['masked']}"

    def _processes(self, size: int) -> LocalRanks:
        if self._ranks is None or self._ranks.closed or self._ranks.size < size:
            self.close()
            grace = recovery_seconds(self.recipe)
            self._ranks = LocalRanks(size, self.recipe.device, grace=grace, preload=["soak.rank"])
        return self._ranks

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()

    def __str__(self) -> str:
        trips = (
            f"{self.trips + self.quick_trips} trips completed on {self.episodes} exchanges: "
            f"{self.trips} compared with the reference, and {self.quick_trips} in bursts"
        )
        return f"{trips}\n{self.verdicts}" if self.recipe.faults else trips


def _is_only_the_kill(error: BaseException, fault: Fault | None, strike: Strike | None) -> bool:
    killed = strike is not None and fault.kind == "kill"
    return killed and bool(re.fullmatch(rf"--- rank {fault.victim} of \d+ died with exit code -9", str(error)))

"""A short, seeded soak, and that a soak notices what it is there to find."""

import os
import re
import shlex
import time

import pytest

import expertway
from soak import supervisor
from soak.__main__ import main
from soak.rank import play_episode


def test_random_trips(node_pool, capsys):
    assert main(["--device", node_pool.device_type, "--seed", "1", "--ranks", "4", "--trips", "500"]) == 0
    assert int(re.search(r"In \d+ s, (\d+) trips completed", capsys.readouterr().out)[1]) >= 500


def test_ranks_are_killed_and_stopped(capsys):
    assert main(["--seed", "2", "--ranks", "3", "--faults", "4"]) == 0
    assert re.search(r"^4 faults.*'kill'.*'stop'", capsys.readouterr().out, re.MULTILINE)


def test_the_others_carry_on(capsys):
    assert main(["--seed", "2", "--ranks", "3", "--faults", "4", "--carry-on"]) == 0
    assert re.search(r"^[1-9] survivors finished, and 0 raised", capsys.readouterr().out, re.MULTILINE)


def play_with_a_wrong_sum(rank, *arguments):
    combine = expertway.Exchange.combine
    expertway.Exchange.combine = lambda *args, **options: combine(*args, **options).add_(1)
    play_episode(rank, *arguments)


def play_with_a_leak(rank, *arguments):
    expertway.Exchange.close = lambda _self: os.memfd_create("forgotten")
    play_episode(rank, *arguments)


def play_with_a_hang(rank, *arguments):
    expertway.Exchange.close = lambda _self: time.sleep(60)
    play_episode(rank, *arguments)


def test_a_hang_is_reported_with_its_stack(monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "play_episode", play_with_a_hang)
    monkeypatch.setattr(supervisor, "recovery_seconds", lambda _recipe: 4)
    monkeypatch.setattr(supervisor, "EPISODE_SECONDS", 0)
    assert main(["--seed", "1", "--episode", "0", "--ranks", "2", "--burst", "0", "--links"]) == 1
    assert re.search(r"(?s)did not finish:.* in play_episode", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("play", "complaint"),
    [(play_with_a_wrong_sum, r"combined.* is .*; expected"), (play_with_a_leak, "left .*forgotten")],
    ids=["wrong sum", "leak"],
)
def test_a_failure_comes_with_the_command_that_repeats_it(play, complaint, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "play_episode", play)
    arguments, reports = ["--seed", "1", "--episode", "3", "--ranks", "2", "--timeout", "2", "--links"], set()
    for _ in range(2):
        assert main(arguments) == 1
        output = capsys.readouterr().out
        assert re.search(complaint, output), output
        reports.add(re.search("The episode had .*", output)[0])
        arguments = shlex.split(re.search("python -m soak (.*)", output)[1])
    assert len(reports) == 1

"""Spin searches every state of the protocol's models, and must find the error in each that lacks a safeguard."""

import math
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import pytest

MODELS = Path(__file__).parent
SOURCE = MODELS.parents[1] / "src"
DEADLOCK = "invalid end state"
VERIFIER_OPTIONS = ("-DSAFETY", "-DNOREDUCE", "-DVECTORSZ=2048", "-DMEMLIM=1500")

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed")


def constant(header: str, name: str) -> int:
    """The value of a constant that is a product of numbers and other constants."""
    definition = re.search(rf"constexpr int {name} = ([\w *]+);", (SOURCE / header).read_text())
    assert definition, f"{header} has no plain definition of {name}"
    factors = definition[1].replace("*", " ").split()
    return math.prod(int(factor) if factor.isdigit() else constant(header, factor) for factor in factors)


LEAD = constant("core/geometry.hpp", "kLead")
RING = constant("core/geometry.hpp", "kRingRounds")
STAND_IN_ROUNDS = constant("cross/crossing.hpp", "kStandInRounds")


def model(file: str, rounds: Iterable[int] = (), **sizes: int) -> tuple[str, dict[str, int]]:
    """`rounds` are the lengths that each rank's batch may have."""
    usual = {"LEAD": LEAD, "RING": RING, "STAND_IN_ROUNDS": STAND_IN_ROUNDS, "CALLS": 1, "CHANNELS": 1}
    return file, usual | sizes | {"SIZES": sum(1 << length for length in rounds)}


CASES = {
    "two ranks": model("one_node.pml", range(8), RANKS=2, SEGMENT=1),
    "three ranks": model("one_node.pml", (0, 3, 6), RANKS=3, SEGMENT=2),
    "short ring": model("one_node.pml", range(6), RANKS=2, SEGMENT=1, RING=LEAD),
    "lanes": model("one_node.pml", (0, 5), RANKS=2, SEGMENT=2, CALLS=3),
    "two nodes": model("two_nodes.pml", (1, 5), RANKS=2, FIRST_NODE=1, ANY_TIME=1),
    "relay": model("two_nodes.pml", (0, 4, 6), RANKS=3, FIRST_NODE=2),
    "relays on both nodes": model("two_nodes.pml", (5,), RANKS=4, FIRST_NODE=2),
    "direct": model("two_nodes.pml", (1, 5), RANKS=3, FIRST_NODE=2, DIRECT=1),
    "two channels": model("two_nodes.pml", (1, 2, 5), RANKS=2, FIRST_NODE=1, CHANNELS=2),
    "two channels and a relay": model("two_nodes.pml", (2,), RANKS=3, FIRST_NODE=2, CHANNELS=2),
    "lanes across nodes": model("two_nodes.pml", (1,), RANKS=3, FIRST_NODE=2, CALLS=3),
    "lanes of four ranks": model("two_nodes.pml", (1,), RANKS=4, FIRST_NODE=2, CALLS=3, ONLY_DISPATCH=1),
    "credits across calls": model("two_nodes.pml", (0, 5), RANKS=2, FIRST_NODE=1, CALLS=3),
    "drain": model("drain.pml", WRITES=2),
    "ordered drain": model("drain.pml", WRITES=2, ORDERED=1),
}

# The safeguard that is taken out, where, and the property that must then fail.
MUTATIONS = [
    ("NO_SLOT_CREDIT", "two ranks", "slot_is_fresh"),
    ("NO_LAST_ROUND_MARK", "two ranks", DEADLOCK),
    ("NO_MAILBOX_WAIT", "two ranks", "mail_is_fresh"),
    ("NO_MAIL_RECYCLING", "two ranks", "mail_is_fresh"),
    ("NO_CREDIT_FOR_MAIL", "two ranks", DEADLOCK),
    ("CREDIT_ALWAYS_RIDES", "short ring", DEADLOCK),
    ("NO_FINISHED_WAIT", "lanes", DEADLOCK),  # A later call overwrites a tag that a peer still waits for.
    ("NO_ANNOUNCING_LAUNCH", "lanes", DEADLOCK),
    ("NO_PARCEL_CREDIT", "relay", "inbox_is_fresh"),
    ("SPARE_CREDITS", "relay", "counter_is_awaited"),
    ("CREDIT_BEFORE_MEETING", "relay", "inbox_is_fresh"),
    ("NO_WEIGHTS_WAIT", "relay", "inbox_is_fresh"),
    ("ONE_STAND_IN_ROUND", "relay", "stand_in_is_fresh"),
    ("COLLECT_WHILE_PUSHING", "relay", DEADLOCK),
    ("NO_MEETING_FOR_CREDIT", "direct", "slot_is_fresh"),
    ("FIRST_CHANNEL_SENDS", "two channels", "inbox_is_fresh"),
    ("FIRST_CHANNEL_CREDITS", "two channels", "inbox_is_fresh"),
    ("NO_PARTNER_WAIT", "lanes across nodes", "inbox_is_fresh"),
    ("NO_LAST_MEETING", "lanes of four ranks", "inbox_is_fresh"),
    ("NO_COUNTER_RESET", "lanes across nodes", "inbox_is_fresh"),
    ("NO_DRAIN", "drain", DEADLOCK),
    ("DRAIN_FIRST_RING", "drain", DEADLOCK),
    ("DRAIN_ONLY_RINGS", "drain", DEADLOCK),
    ("EARLY_SIGNAL", "drain", "inbox_is_fresh"),
]


def run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def search(folder: Path, case: str, mutation: str | None = None, *options: str) -> str:
    """Returns the verifier's report. After an error, `./pan -r` in `folder` replays the steps to it."""
    file, sizes = CASES[case]
    defines = [f"-D{name}={value}" for name, value in sizes.items()] + ([f"-D{mutation}"] if mutation else [])
    run(folder, "spin", *defines, "-a", str(MODELS / file))
    # A search that ends at its first error is quicker than optimising it.
    run(folder, "gcc", "-O0" if mutation else "-O1", "-w", *VERIFIER_OPTIONS, "-o", "pan", "pan.c")
    return run(folder, "./pan", "-n", "-w22", *options)


@pytest.mark.parametrize("case", CASES)
def test_the_protocol_is_right_in_every_state(tmp_path: Path, case: str) -> None:
    report = search(tmp_path, case)
    assert "errors: 0\n" in report, report
    assert not re.search("not completed|too small|MEMLIM|out of memory", report), report


@pytest.mark.parametrize(("mutation", "case", "error"), MUTATIONS)
def test_a_missing_safeguard_is_found(tmp_path: Path, mutation: str, case: str, error: str) -> None:
    # Many faults can show either way, so the search overlooks the other kind.
    report = search(tmp_path, case, mutation, "-A" if error == DEADLOCK else "-E")
    assert re.search(rf"^pan:1: (assertion violated )?{error} ", report, re.MULTILINE), report

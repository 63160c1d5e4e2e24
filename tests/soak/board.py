"""What the ranks and their supervisor tell each other. It is kept in files, which outlive a killed rank."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

_FIELDS = [
    ("pid", "i8"),
    ("steps_begun", "i8"),
    ("trips", "i8"),  # That were compared with the reference.
    ("quick_trips", "i8"),
    ("in_call", "?"),
    ("hold", "?"),  # Set by the supervisor: wait before the next step.
    ("held", "?"),
    ("failed_at", "f8"),
    ("error", "S1000"),
    ("masked", "i8"),  # In the end, a bit for each rank.
    ("closed_at", "f8"),  # Written last.
]


def open_board(folder: Path, ranks: int) -> np.ndarray:
    """A record for each rank, zero at first."""
    file = folder / "board"
    return np.asarray(np.memmap(file, np.dtype(_FIELDS, align=True), "r+" if file.exists() else "w+", shape=ranks))


def wait_until(condition: Callable[[], object], seconds: float, pause: float = 0.001) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True

"""How a subcommand ends: its exit code, and its report as text or JSON."""

import json
import os
import shlex
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

WIDTH = 110


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    RANK_LOST = 3
    INTERRUPTED = 130


class UsageError(ValueError):
    """An argument, a file or a launcher's variable cannot be used. The message names it."""


def printable(text: str) -> str:
    """Names come from files and other machines, and must not drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def paragraph(text: str, first: str = "") -> str:
    """Wrapped under `first`. Lines that are already apart, such as a traceback's, stay so."""
    lines = [
        wrapped
        for line in text.splitlines()
        for wrapped in textwrap.wrap(line, WIDTH - len(first), break_long_words=False, break_on_hyphens=False)
    ]
    return first + ("\n" + " " * len(first)).join(lines)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are text, and the others are set to the right."""
    cells = [[str(cell) for cell in row] for row in [headings, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{'<' if index < left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def named_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-3, 6"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    noun = "rank" if sum(map(len, runs)) == 1 else "ranks"
    return f"{noun} {', '.join(str(run[0]) if len(run) == 1 else f'{run[0]}-{run[-1]}' for run in runs)}"


def publish(args: Namespace, report: dict[str, Any], text: str) -> None:
    document = json.dumps({"command": shlex.join(["expertway", *args.argv]), **report}, indent=2)
    try:
        print(document if args.json else printable(text), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has seen enough. The flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if args.output:
        try:
            args.output.write_text(document + "\n")
        except OSError as error:
            raise UsageError(f"--output {args.output} cannot be written: {error.strerror}") from None

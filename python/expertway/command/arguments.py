"""The options that subcommands share."""

import math
import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from expertway.benchmark.formats import SCALE_GROUP
from expertway.benchmark.workload import DECODE_TOKENS, Case
from expertway.command.limits import require_within_limits
from expertway.command.models import PRESETS, Model
from expertway.command.outcome import UsageError

_MOST_NUMBER = 100_000  # Several timeouts of this many seconds still fit the system's waits.


def whole_number(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) <= _MOST_NUMBER:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number above 0, up to {_MOST_NUMBER}")


def word(text: str) -> str:
    return text.strip().lower().replace("_", "-")


def new_file(text: str) -> Path:
    """Checked at once, so that a long run is not lost to a mistyped path."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise ArgumentTypeError(f"{text!r} is a folder; expected a file's name")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    return path


class Numbers(Action):
    """A list with spaces or commas between its numbers, in one word or several."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None) -> None:
        text = " ".join(values)
        items = re.findall(r"[^\s,;\[\]]+", text) or [text]
        if any(len(item) > 1 and item.startswith("0") for item in items):
            raise ArgumentError(self, f"{text!r} seems to have a thousands separator; write 4096 rather than 4,096")
        try:
            setattr(namespace, self.dest, sorted(set(map(whole_number, items))))
        except ArgumentTypeError as error:
            raise ArgumentError(self, str(error)) from None


def add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--output", type=new_file, metavar="FILE", help="also write the JSON report to a file")


def add_rank_arguments(parser: ArgumentParser, timeout: float) -> None:
    group = parser.add_argument_group(
        "ranks", "Under torchrun, mpirun or srun, the launcher's processes are the ranks."
    )
    group.add_argument("--ranks", type=whole_number, help="to start here; default: one per GPU, and at least 2")
    group.add_argument("--device", type=word, choices=["cuda", "cpu"], help="default: cuda if it can be used")
    group.add_argument("--nodes", type=whole_number, help="divide the ranks into nodes, to try the network on one host")
    group.add_argument(
        "--timeout", type=positive_number, default=timeout, help=f"seconds to wait for a rank; default: {timeout:g}"
    )


def add_workload_arguments(parser: ArgumentParser, tokens: str) -> None:
    group = parser.add_argument_group("workload")
    group.add_argument(
        "--model",
        nargs="+",
        default=["deepseek-v3"],
        help=f"config.json files, their folders, or any of {', '.join(PRESETS)}; default: deepseek-v3",
    )
    group.add_argument("--tokens", nargs="+", action=Numbers, help=f"per rank; default: {tokens}")
    group.add_argument(
        "--layout", type=word, choices=["grouped", "slabs", "compact"], default="grouped", help="default: grouped"
    )
    group.add_argument(
        "--dtype",
        type=word,
        choices=["fp8", "bf16"],
        help=f"of dispatched rows; default: fp8 if hidden is a multiple of {SCALE_GROUP}. Combine moves bf16",
    )


def batch_sizes(args: Namespace, default: list[int]) -> list[int]:
    """Slabs are for decoding."""
    most = DECODE_TOKENS if args.layout == "slabs" else math.inf
    if args.tokens and max(args.tokens) > most:
        raise UsageError(f"--tokens is {max(args.tokens)}, but --layout slabs takes at most {most}")
    return args.tokens or [tokens for tokens in default if tokens <= most]


def case_for(args: Namespace, model: Model, ranks: int, tokens: int, sms: int = 0) -> Case:
    require_within_limits(ranks, tokens, model.hidden, model.experts, model.topk)
    whole_groups = model.hidden % SCALE_GROUP == 0
    if args.dtype == "fp8" and not whole_groups:
        raise UsageError(f"--dtype fp8 needs a multiple of {SCALE_GROUP}, and {model.name} has hidden {model.hidden}")
    fp8 = whole_groups and args.dtype != "bf16"
    return Case(args.layout, ranks, sms, tokens, model.hidden, model.experts, model.topk, fp8=fp8)


def describe_case(name: str, case: Case) -> str:
    return (
        f"{name}: hidden {case.hidden}, top-{case.topk} of {case.experts} experts, {case.mode} layout, "
        f"{'FP8' if case.fp8 else 'BF16'} dispatch, BF16 combine"
    )

"""Reads the command line and runs a subcommand."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import expertway
from expertway.command import bench, doctor, plan
from expertway.command.joined_ranks import has_stuck_step
from expertway.command.outcome import Exit, UsageError, printable

SUBCOMMANDS = {"doctor": doctor, "bench": bench, "plan": plan}


def describe_build() -> str:
    """pip hides the build's own report."""
    no_cuda = "not built (they need the CUDA toolkit, 12.5 or newer, at install time)"
    no_network = "not built (it needs the headers of libfabric and hwloc at install time)"
    return (
        f"expertway {expertway.__version__}\n"
        "CPU path: built\n"
        f"CUDA kernels: {'built' if expertway.built_with_cuda() else no_cuda}\n"
        f"Network transport: {'built' if expertway.built_with_network() else no_network}"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="expertway",
        description="Diagnoses, times and sizes Expertway. With no arguments, says which parts were built.",
        epilog="Exit codes: 0 success, 1 a check failed, 2 bad arguments, 3 a rank was missing, died or got stuck.",
    )
    parser.add_argument("--version", action="version", version=f"expertway {expertway.__version__}")
    choices = parser.add_subparsers(dest="subcommand")
    for name, module in SUBCOMMANDS.items():
        module.add_arguments(choices.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def run(argv: Sequence[str]) -> Exit:
    args = _parser().parse_args(argv, argparse.Namespace(argv=list(argv)))
    if args.subcommand is None:
        print(describe_build())
        return Exit.OK
    try:
        return Exit(SUBCOMMANDS[args.subcommand].run(args))
    except UsageError as error:
        print(f"expertway {args.subcommand}: error: {printable(str(error))}", file=sys.stderr)
        return Exit.USAGE
    except KeyboardInterrupt:
        return Exit.INTERRUPTED


def main() -> NoReturn:
    code = run(sys.argv[1:])
    if has_stuck_step():
        # The interpreter's own ending would wait for that step's device or group.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)

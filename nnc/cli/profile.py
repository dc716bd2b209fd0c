"""Time each node of a graph file."""

from __future__ import annotations

import argparse
from pathlib import Path

import nnc
from nnc.cli import plan_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    plan_options.add_arguments(parser, optimize=True)
    parser.add_argument(
        "--runs", type=_count, metavar="N", help="how many to time (default: a second's worth)"
    )
    parser.add_argument("--slowest", type=_count, metavar="N", help="list only so many nodes")
    parser.add_argument("--trace", type=Path, metavar="FILE.json", help="write one for Perfetto")


def execute(arguments: argparse.Namespace) -> None:
    profile = plan_options.inspect(nnc.profile, arguments, runs=arguments.runs)
    if arguments.trace:
        profile.save_trace(arguments.trace)
    print(profile.table(arguments.slowest))


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)

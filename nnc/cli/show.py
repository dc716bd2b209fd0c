"""List the nodes of a graph file with their shapes and costs, or draw them."""

from __future__ import annotations

import argparse
from pathlib import Path

import nnc
from nnc.cli import plan_options
from nnc.formats import files

_DRAWINGS = {".dot": "dot", ".gv": "dot", ".svg": "svg"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    plan_options.add_arguments(parser, optimize=False)
    parser.add_argument(
        "--format",
        choices=("table", "dot", "svg"),
        help="svg needs Graphviz (default: as the name of the output says, or table)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write instead of printing")


def execute(arguments: argparse.Namespace) -> None:
    description, path = plan_options.inspect(nnc.describe, arguments), arguments.output
    chosen = arguments.format or _DRAWINGS.get(path and path.suffix.lower(), "table")
    shown = {"table": description.table, "dot": description.dot, "svg": description.svg}[chosen]()
    if path:
        files.atomic_write(path, lambda draft: draft.write_text(f"{shown.rstrip()}\n", "utf-8"))
    else:
        print(shown.rstrip())

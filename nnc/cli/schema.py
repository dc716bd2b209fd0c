"""Print a JSON Schema of graph files, with which editors complete and check them."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import nnc
from nnc.cli import commands
from nnc.formats import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE", help="write instead of printing")


def execute(arguments: argparse.Namespace) -> None:
    text = json.dumps(nnc.schema(commands.loadable()), indent=1)
    if arguments.output:
        files.atomic_write(arguments.output, lambda draft: draft.write_text(f"{text}\n", "ascii"))
    else:
        print(text)

"""The `nnc` command. A subcommand is a module with `add_arguments` and `execute`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

import nnc
from nnc.cli import (
    check,
    commands,
    convert,
    cuda,
    info,
    profile,
    quantize,
    run,
    schema,
    show,
    train,
)

_SUBCOMMANDS = (run, train, check, convert, quantize, show, profile, schema, commands, info, cuda)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for a refused file or a failed run. Bad usage exits with 2."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.execute(arguments)
        sys.stdout.flush()
    except nnc.Error as error:
        print(error, file=sys.stderr)
        return 1
    except MemoryError:
        print("nnc: out of memory", file=sys.stderr)
        return 1
    except OSError as error:
        # Only printing raises this. Redirect stdout, or Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"nnc: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    """Prints only the message, since a location in nnc's source is no help on the command line."""
    print(f"warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nnc", description=nnc.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"nnc {nnc.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _SUBCOMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        module.add_arguments(subparser)
        subparser.set_defaults(execute=module.execute)
    return parser

"""Train a graph file as its `train` section says, or resume doing so."""

from __future__ import annotations

import argparse
from pathlib import Path

import nnc
from nnc.backends import distributed
from nnc.backends.distributed.group import ProcessGroup
from nnc.cli import graph_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    graph_file.add_arguments(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="for the model, the log and the checkpoint (default: NAME-trained, for NAME.yaml)",
    )
    parser.add_argument("--device", default="cpu", help="where to train (default: %(default)s)")
    parser.add_argument(
        "--restart", action="store_true", help="replace the folder's checkpoint instead of resuming"
    )
    parser.add_argument(
        "--checkpoint-seconds",
        type=float,
        metavar="S",
        help="the time between checkpoints within an epoch (default: five minutes)",
    )
    parser.add_argument("--plot", action="store_true", help="draw the curves, with matplotlib")
    parser.add_argument("--quiet", action="store_true", help="print nothing but errors")
    parser.add_argument(
        "--separate",
        action="store_true",
        help="under mpiexec or srun, train in each process by itself instead of together",
    )


def execute(arguments: argparse.Namespace) -> None:
    world = ProcessGroup() if arguments.separate else distributed.default_group()
    try:
        with world.propagating_errors():
            _train(arguments, world)
    except nnc.Error as error:
        if world.rank and world.was_propagated(error):
            raise SystemExit(1) from None  # rank 0 says why
        raise


def _train(arguments: argparse.Namespace, world: ProcessGroup) -> None:
    # Imported here, or they would slow the start of every other subcommand.
    from nnc.training.driver import CHECKPOINT_SECONDS
    from nnc.training.output_folder import OutputFolder

    source, seconds = Path(arguments.file), arguments.checkpoint_seconds
    recipe = graph_file.load_recipe(arguments)
    folder = OutputFolder(arguments.output or Path(f"{source.stem}-trained"))
    if folder.model.resolve() == source.resolve():
        raise nnc.FileError(f"{source}: the trained model would replace it: choose another folder")
    try:
        nnc.train(
            recipe,
            folder.path,
            device=arguments.device,
            restart=arguments.restart,
            checkpoint_seconds=CHECKPOINT_SECONDS if seconds is None else seconds,
            plot=arguments.plot,
            quiet=arguments.quiet,
            data_parallel=world.size > 1,
        )
    except nnc.FileError:
        raise
    except nnc.Error as error:
        raise error.within(source) from None
    if not arguments.quiet and world.rank == 0:
        print(f"saved {folder.model}")

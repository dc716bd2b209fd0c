"""Drives a training run: resumes it, saves checkpoints, shows progress and handles signals."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nnc.backends import distributed
from nnc.backends.distributed.group import ProcessGroup
from nnc.commands.framework.parameters import between, checked
from nnc.core.errors import ParameterError, brief
from nnc.formats import PathLike, as_path
from nnc.graph.graph import Graph
from nnc.training import report
from nnc.training.checkpoint import Checkpoint
from nnc.training.epoch_loop import DivergenceError, Run
from nnc.training.metrics import Epoch
from nnc.training.output_folder import OutputFolder
from nnc.training.recipe import Recipe

CHECKPOINT_SECONDS = 300


class Trained(NamedTuple):
    model: Graph
    """The graph without its loss, labels and optimiser."""
    history: list[Epoch]


def train(
    recipe: Recipe,
    folder: PathLike,
    *,
    device: str = "cpu",
    restart: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    plot: bool = False,
    quiet: bool = False,
    data_parallel: bool = False,
) -> Trained:
    """Train a copy of the recipe's graph, and write the model, a log and a checkpoint to `folder`.

    It resumes from a checkpoint that is there, unless told to `restart`. Checkpoints are saved
    after each epoch, every `checkpoint_seconds` within one, and on Ctrl-C or SIGTERM. With
    `data_parallel`, the ranks of an MPI job share each batch, and only rank 0 uses the folder.
    """
    if not isinstance(recipe, Recipe):
        raise ParameterError(f"expected an nnc.Recipe, found {brief(recipe)}", "recipe")
    checked("checkpoint_seconds", checkpoint_seconds, between(0, math.inf))
    out = OutputFolder(as_path(folder))
    world = distributed.default_group() if data_parallel else ProcessGroup()
    with world.propagating_errors():
        if plot and world.rank == 0:
            report.require_plotting(out.plot)
        run, checkpoint = Run(recipe, device, world), Checkpoint(out.checkpoint, recipe)
        world.checked_barrier("the start of a run", *checkpoint.shared_settings())
        if world.rank:
            model = _train_as_worker(run)
        else:
            with out.locked():
                _train_as_root(run, checkpoint, out.log, restart, checkpoint_seconds, quiet)
                out.save_model(model := run.model())
                if plot:
                    report.write_plot(out.plot, run.history)
        world.checked_barrier("the end of the run")
    return Trained(model, run.history)


def _train_as_worker(run: Run) -> Graph:
    """Trains on a rank other than 0, which writes no files and prints nothing."""
    run.follow_first_rank()
    with _deferred_signals(run.world) as is_stopping:
        any(is_stopping() for _ in run.advance())
    return run.model()


def _train_as_root(
    run: Run, checkpoint: Checkpoint, log: Path, restart: bool, seconds: float, quiet: bool
) -> None:
    """Starts or resumes the run on rank 0, and saves a checkpoint at least every `seconds`."""
    from tqdm import tqdm

    def announce(line: str) -> None:
        if not quiet:
            with tqdm.external_write_mode():
                print(line, flush=True)

    if checkpoint.path.exists() and not restart:
        checkpoint.restore(run)
        announce(f"resuming from {checkpoint.path} after step {run.step} of {run.recipe.steps}")
    else:
        checkpoint.save(run)
    report.write_log(log, run.history)
    run.follow_first_rank()

    steps, saved_step, saved_at = run.recipe.steps, run.step, time.monotonic()
    # With `disable=None`, tqdm shows the bar only on a terminal.
    bar = tqdm(total=steps, initial=run.step, unit="step", leave=False, disable=quiet or None)
    with _deferred_signals(run.world) as is_asked_to_stop, bar:
        try:
            for epoch in run.advance():
                is_stopping = is_asked_to_stop()
                is_due = run.step > saved_step and time.monotonic() - saved_at >= seconds
                if epoch or is_due or is_stopping:
                    checkpoint.save(run)
                    saved_step, saved_at = run.step, time.monotonic()
                if epoch:
                    report.write_log(log, run.history)
                    announce(report.summary(epoch, run.recipe.epochs))
                else:
                    bar.set_postfix(loss=run.tally.loss, refresh=False)
                    bar.update(run.step - bar.n)
                if is_stopping:
                    announce(f"stopped: {checkpoint.path} holds step {saved_step} of {steps}")
                    break
        except DivergenceError as error:
            error.args = (f"{error}; {checkpoint.path} still holds step {saved_step}",)
            raise


@contextlib.contextmanager
def _deferred_signals(world: ProcessGroup) -> Iterator[Callable[[], bool]]:
    """Defers the first Ctrl-C or SIGTERM to the end of the block. A second one acts at once.

    Yields a function, which all ranks must call together, that returns True if any of them has
    received such a signal.
    """
    requests: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in ((signal.SIGINT, signal.SIGTERM) if is_main else ())
        if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None)
    }

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_signal(number: int, frame: object) -> None:
        requests.append(number)
        restore()

    def is_stopping() -> bool:
        found = [n for asked in world.all_gather("a look for signals", requests[:1]) for n in asked]
        requests.extend(found)
        return bool(found)

    try:
        for number in handlers:
            signal.signal(number, on_signal)
        yield is_stopping
        # A rank that dies ends the job, so none may until the checkpoint is saved.
        is_stopping()
    finally:
        restore()
    if requests:
        signal.raise_signal(requests[0])
        raise KeyboardInterrupt  # The program's own handler returned, but the run is incomplete.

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

import numpy as np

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


class _Callbacks(NamedTuple):
    on_step: Callable[[int, float], object] | None
    on_epoch: Callable[[Epoch, Graph], object] | None

    def ask_to_stop(self, run: Run, epoch: Epoch | None, has_stepped: bool) -> bool:
        answer = None
        if epoch and self.on_epoch:
            answer = self.on_epoch(epoch, run.model())
        elif has_stepped and self.on_step and run.last_loss is not None:
            answer = self.on_step(run.step, run.last_loss)
        # Other values do not count, since a lambda may pass on what `file.write` returned.
        return isinstance(answer, bool | np.bool_) and bool(answer)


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
    on_step: Callable[[int, float], object] | None = None,
    on_epoch: Callable[[Epoch, Graph], object] | None = None,
) -> Trained:
    """Train a copy of the recipe's graph, and write the model, a log and a checkpoint to `folder`.

    It resumes from a checkpoint that is there, unless told to `restart`. Checkpoints are saved
    after each epoch, every `checkpoint_seconds` within one, and on Ctrl-C or SIGTERM. With
    `data_parallel`, the ranks of an MPI job share each batch, and only rank 0 uses the folder.

    `on_step` is called with each step's number and its last batch's loss, and `on_epoch` with each
    line of the log and a copy of the model. Either may return True to end the run there.
    """
    if not isinstance(recipe, Recipe):
        raise ParameterError(f"expected an nnc.Recipe, found {brief(recipe)}", "recipe")
    checked("checkpoint_seconds", checkpoint_seconds, between(0, math.inf))
    callbacks = _Callbacks(on_step, on_epoch)
    for name, callback in callbacks._asdict().items():
        if callback is not None and not callable(callback):
            raise ParameterError(f"{name} must be a function, found {brief(callback)}", name)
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
            with out.locked(recipe):
                _train_as_root(
                    run, checkpoint, out.log, restart, checkpoint_seconds, quiet, callbacks
                )
                out.save_model(model := run.model(best=True), recipe.classes)
                if plot and run.history:
                    report.write_plot(out.plot, run.history)
        world.checked_barrier("the end of the run")
    return Trained(model, run.history)


def _train_as_worker(run: Run) -> Graph:
    """Trains on a rank other than 0, which writes no files and prints nothing."""
    run.follow_first_rank()
    with _deferred_signals(run.world) as is_stopping, contextlib.closing(run.advance()) as points:
        any(is_stopping(False) for _ in points)
    return run.model(best=True)


def _train_as_root(
    run: Run,
    checkpoint: Checkpoint,
    log: Path,
    restart: bool,
    seconds: float,
    quiet: bool,
    callbacks: _Callbacks,
) -> None:
    """Starts or resumes the run on rank 0, and saves a checkpoint at least every `seconds`."""
    from tqdm import tqdm

    def announce(line: str) -> None:
        if not quiet:
            with tqdm.external_write_mode():
                print(line, flush=True)

    steps = run.recipe.known_steps
    of_all = "" if steps is None else f" of {steps}"
    if checkpoint.path.exists() and not restart:
        checkpoint.restore(run)
        announce(f"resuming from {checkpoint.path} after step {run.step}{of_all}")
    else:
        checkpoint.save(run)
    report.write_log(log, run.history)
    run.follow_first_rank()

    saved, saved_step, saved_at = (len(run.history), run.position), run.step, time.monotonic()

    def save() -> None:
        nonlocal saved, saved_step, saved_at
        if (place := (len(run.history), run.position)) != saved:
            checkpoint.save(run)
            saved, saved_step, saved_at = place, run.step, time.monotonic()

    # With `disable=None`, tqdm shows the bar only on a terminal.
    bar = tqdm(total=steps, initial=run.step, unit="step", leave=False, disable=quiet or None)
    points, step = run.advance(), run.step
    with _deferred_signals(run.world) as is_stopping, bar, contextlib.closing(points):
        try:
            for epoch in points:
                if epoch or time.monotonic() - saved_at >= seconds:
                    save()
                if epoch:
                    report.write_log(log, run.history)
                    announce(report.summary(epoch, run.recipe.epochs))
                else:
                    bar.set_postfix(loss=run.tally.loss, refresh=False)
                    bar.update(run.step - bar.n)
                has_stepped, step = run.step > step, run.step
                if is_stopping(callbacks.ask_to_stop(run, epoch, has_stepped)):
                    save()
                    announce(f"stopped: {checkpoint.path} holds step {saved_step}{of_all}")
                    break
        except DivergenceError as error:
            error.args = (f"{error}; {checkpoint.path} still holds step {saved_step}",)
            raise
    metric, best = run.recipe.watched.metric, run.best_epoch
    if best and run.is_out_of_patience:
        announce(f"stopped early: {metric} has not improved since epoch {best.epoch}")
    if best and run.recipe.keep_best:
        announce(f"keeping epoch {best.epoch}, which has the best {metric}")


@contextlib.contextmanager
def _deferred_signals(world: ProcessGroup) -> Iterator[Callable[[bool], bool]]:
    """Defers the first Ctrl-C or SIGTERM to the end of the block. A second one acts at once.

    Yields a function, which all ranks must call together, that returns True if any of them has
    received such a signal, or has passed True.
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

    def is_stopping(is_wanted: bool) -> bool:
        answers = world.all_gather("a look for signals", (is_wanted, requests[:1]))
        requests.extend(number for _, numbers in answers for number in numbers)
        return any(wanted or numbers for wanted, numbers in answers)

    try:
        for number in handlers:
            signal.signal(number, on_signal)
        yield is_stopping
        # A rank that dies ends the job, so none may until the checkpoint is saved.
        is_stopping(False)
    finally:
        restore()
    if requests:
        signal.raise_signal(requests[0])
        raise KeyboardInterrupt  # The program's own handler returned, but the run is incomplete.

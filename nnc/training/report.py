"""Reports a run's history as lines of text, as a CSV log and as a plot."""

from __future__ import annotations

import csv
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnc.core.errors import FileError
from nnc.formats import files
from nnc.training.metrics import Epoch


def summary(epoch: Epoch, epochs: int) -> str:
    parts = [f"epoch {epoch.epoch:{len(str(epochs))}}/{epochs}"]
    for label, loss, accuracy in (
        ("", epoch.loss, epoch.accuracy),
        ("validation ", epoch.validation_loss, epoch.validation_accuracy),
    ):
        parts += [] if loss is None else [f"{label}loss {loss:#.4g}"]
        parts += [] if accuracy is None else [f"{label}accuracy {accuracy:.2%}"]
    parts += [f"{name} {value:#.4g}" for name, value in epoch.metrics.items()]
    return "  ".join(parts)


def write_log(path: Path, history: Sequence[Epoch]) -> None:
    def write(temporary: Path) -> None:
        with temporary.open("w", newline="", encoding="utf-8") as file:
            names = dict.fromkeys(
                [*Epoch._fields, *(n for epoch in history for n in epoch.metrics)]
            )
            writer = csv.DictWriter(file, list(names), lineterminator="\n")
            writer.writeheader()
            writer.writerows(epoch.columns() for epoch in history)

    files.atomic_write(path, write)


def require_plotting(path: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise FileError(f"{path}: a plot needs matplotlib: pip install matplotlib")


def write_plot(path: Path, history: Sequence[Epoch]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    measures = ["loss"] if history[-1].accuracy is None else ["loss", "accuracy"]
    measures += [name for name in history[-1].metrics if not name.startswith("validation_")]
    figure = Figure(figsize=(5 * len(measures), 3.5), layout="constrained")
    for position, measure in enumerate(measures, 1):
        axes = figure.add_subplot(1, len(measures), position, xlabel="epoch")
        axes.set_ylabel(measure, parse_math=False)
        for label, field in (("training", measure), ("validation", f"validation_{measure}")):
            if history[-1].columns().get(field) is not None:
                values = np.array([epoch.columns().get(field) for epoch in history], float)
                axes.plot([epoch.epoch for epoch in history], values, marker=".", label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    files.atomic_write(path, lambda temporary: figure.savefig(temporary, dpi=150))

"""Draws every case's ratio, in a row for each family."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import Table

AHEAD, BEHIND = "#2a6fb0", "#d1495b"
TICKS = (0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20)


def draw(tables: Sequence[Table], title: str, path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.4 + 0.38 * len(tables)), layout="constrained")
    axes = figure.subplots()
    for row, table in enumerate(tables):
        ratios = table.ratios
        heights = row + np.linspace(-0.25, 0.25, len(ratios) + 2)[1:-1]
        colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
        axes.scatter(ratios, heights, 16, colours, linewidths=0)
        axes.plot([table.mean] * 2, [row - 0.35, row + 0.35], "k", linewidth=2)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for tick in TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(tables)), [f"{t.title}  {t.mean:.2f}×" for t in tables])
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=1)
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("The fastest peer's time over nnc's. A dot is a case, a bar their mean.")
    axes.set_title(title, fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Keep the SVG's labels as text rather than outlines, and make the file reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nnc"}):
        figure.savefig(path, metadata={"Date": None})

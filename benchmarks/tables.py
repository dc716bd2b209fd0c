"""Runs families of cases, and prints their results as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.harness import Case, Result, Unit, measure

# Takes FLOPs and bytes, and returns the shortest time in which the machine could process them.
Limit = Callable[[float, float], float]


class Table(NamedTuple):
    """A family's results. It keeps no cases, since their operands and models exceed 20 GB."""

    title: str
    ratios: list[float]
    misses: int
    target: float | None
    """The target for the geometric mean of the ratios."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def missed(self) -> bool:
        return self.mean < (self.target or 0) or self.misses > 0


def report(
    title: str, cases: Iterable[Case], target: float | None = None, limit: Limit | None = None
) -> Table:
    """Prints each row as its case finishes."""
    print(f"\n## {title}\n")
    _heading("Case", "nnc", "Rate", "Of limit", "Fastest peer", "Ratio", "Target")
    ratios, misses = [], 0
    for result in map(measure, cases):
        _row(*_cells(result, limit))
        ratios.append(result.ratio)
        misses += result.missed
    return Table(title, ratios, misses, target)


def summarise(tables: Sequence[Table]) -> None:
    print("\n## Summary\n")
    _heading("Family", "Cases", "Geometric mean", "Target", "Least", "Cases under their target")
    for table in tables:
        mean = f"{table.mean:.2f}", _target(table.target, table.mean)
        _row(table.title, len(table.ratios), *mean, f"{min(table.ratios):.2f}", table.misses)


def _cells(result: Result, limit: Limit | None) -> list[str]:
    case, ours = result.case, result.seconds["nnc"]
    rate = share = ""
    if case.flops or case.nbytes:
        unit = "GFLOP/s" if case.flops else "GB/s"
        rate = f"{(case.flops or case.nbytes) / ours / 1e9:.0f} {unit}"
        share = f"{limit(case.flops, case.nbytes) / ours:.0%}" if limit else ""
    as_text = {Unit.BYTES: _megabytes, Unit.NATS: _nats}.get(case.unit or Unit.SECONDS, _duration)
    peer = f"{result.best_peer} {as_text(result.seconds[result.best_peer])}"
    ratio = f"{result.ratio:.2f}", _target(case.target, result.ratio)
    return [case.name, as_text(ours), rate, share, peer, *ratio]


def _heading(*titles: str) -> None:
    _row(*titles)
    _row(*["---"] * len(titles))


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _target(target: float | None, ratio: float) -> str:
    return "" if target is None else f"{target:.2f}{' MISSED' if ratio < target else ''}"


def _nats(divergence: float) -> str:
    return f"{divergence:.3g} nats"


def _megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:.3g} MB"


def _duration(seconds: float) -> str:
    seconds = float(f"{seconds:.3g}")  # round first, or 999.7 µs would print as 1e+03
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")) if seconds >= s
    )
    return f"{seconds / scale:.3g} {unit}"

"""The time loop as one product and a few maps for each step, which serves any cell and device."""

from __future__ import annotations

from nnc.backends.lowering.primitives import Recurrence
from nnc.backends.lowering.recurrence.cells import CELLS, Cell
from nnc.backends.lowering.recurrence.sequences import Padding, Sequences, split
from nnc.backends.region import Region
from nnc.commands.recurrence import CellWeights


def forward(sequences: Sequences, job: Recurrence, saves: bool) -> None:
    for direction in range(len(job.cells)):
        with sequences.builder.scope():
            _forward(sequences, job, direction, saves)


def backward(
    sequences: Sequences, job: Recurrence, dgates: Region, wanted: list[CellWeights[Region | None]]
) -> None:
    """Also writes the gradients of a projection and of peepholes, which only this loop has."""
    for direction, gradients in enumerate(wanted):
        with sequences.builder.scope():
            _backward(sequences, job, direction, dgates[direction], gradients)


def _cell_and_times(sequences: Sequences, job: Recurrence, direction: int) -> tuple[Cell, range]:
    cell = CELLS[job.command.cell](sequences, job.command, job.cells[direction])
    return cell, range(sequences.steps)[:: -1 if job.command.reverses[direction] else 1]


def _forward(sequences: Sequences, job: Recurrence, direction: int, saves: bool) -> None:
    builder, (cell, times) = sequences.builder, _cell_and_times(sequences, job, direction)
    y, saved = split(job.y, len(job.cells))[direction], job.saved[direction]
    states, padding = (job.h[direction], job.c[direction]), Padding(sequences)

    def step(time: int) -> None:
        gates, extra, old_h = cell.parts(saved[time])
        new_states, value = cell.step(gates, *states)
        if saves:
            builder.copy(old_h, states[0])
        if saves and value:
            builder.copy(extra, value)
        for state, new in zip(states, new_states, strict=False):
            padding.advance(time, state, new)
        builder.copy(y[time], states[0])

    builder.repeat(times, step, cell.matrices)
    padding.trim(y, y)
    if saves:
        padding.trim(saved, saved)


def _backward(
    sequences: Sequences,
    job: Recurrence,
    direction: int,
    dgates: Region,
    wanted: CellWeights[Region | None],
) -> None:
    builder, (cell, times) = sequences.builder, _cell_and_times(sequences, job, direction)
    saved, (dh, dc) = job.saved[direction], (job.h[direction], job.c[direction])
    padding = Padding(sequences)
    # Each step adds the gradient that the later ones pass to its h.
    totals = padding.trimmed(split(job.y, len(job.cells))[direction])

    def step(time: int) -> None:
        builder.map("ewsum", totals[time], [totals[time], dh])
        earlier = cell.reverse(dgates[time], *cell.parts(saved[time]), totals[time], dc)
        for state, new in zip((dh, dc), earlier, strict=False):
            padding.advance(time, state, new)

    builder.repeat(times[::-1], step, cell.matrices)
    padding.trim(dgates, dgates)
    padding.trim(totals, totals)
    cell.write_own_gradients(wanted, saved, dgates, totals)

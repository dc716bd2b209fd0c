"""One recurrent layer: the products over all steps, on either side of the time loop."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Recurrence
from nnc.backends.lowering.recurrence import unrolled
from nnc.backends.lowering.recurrence.sequences import (
    Padding,
    Sequences,
    multiply,
    split,
    sum_outer_products,
)
from nnc.backends.region import Region
from nnc.commands.recurrence import CellWeights


class Layer:
    """All sequences that this takes and gives have time as their first axis."""

    def __init__(
        self, sequences: Sequences, command: cmd.recurrent, x: Region, weights: list[Region]
    ) -> None:
        self._sequences, self._builder, self._command = sequences, sequences.builder, command
        self.x, self._cells = x, command.cells(weights)
        self._gates, self._width = self._cells[0].w_hh.shape
        self._hidden = self._gates // len(command.gates)
        self._scales_product = command.cell == "gru" and command.linear_before_reset

    def rows_to_save(self) -> Region:
        return self._rows(self._command.saved_width(self._hidden))

    def forward(
        self,
        y: Region,
        h0: Region | None,
        c0: Region | None,
        hn: Region | None = None,
        cn: Region | None = None,
        saved: Region | None = None,
    ) -> None:
        builder, real = self._builder, self._sequences.real
        rows = self._rows_of_gates() if saved is None else self._writable(saved)
        for direction, cell in enumerate(self._cells):
            # A reset gate that scales the product with w_hh scales its bias too.
            biases = [cell.b_ih] if self._scales_product else [cell.b_ih, cell.b_hh]
            addends = [builder.converted(bias, real) for bias in biases if bias]
            gates = rows[direction, ..., : self._gates]
            multiply(builder, gates, self.x, cell.w_ih.permute((1, 0)), *addends)
        job = self._job(self._writable(y), rows, h0, c0)
        if not builder.emit_recurrence(job, saves=saved is not None):
            unrolled.forward(self._sequences, job, saves=saved is not None)
        for output, value in ((y, job.y), (hn, job.h), (cn, job.c), (saved, rows)):
            if output:
                builder.copy(output, value)

    def backward(
        self,
        dy: Region,
        dx: Region | None,
        saved: Region,
        dhn: Region | None,
        dcn: Region | None,
        dh0: Region | None,
        dc0: Region | None,
        dweights: list[Region | None],
    ) -> None:
        builder, sequences = self._builder, self._sequences
        dgates, wanted = self._rows_of_gates(), self._command.cells(dweights)
        job = self._job(self._readable(dy), self._readable(saved), dhn, dcn)
        if not builder.emit_recurrence_gradient(job, dgates):
            unrolled.backward(sequences, job, dgates, wanted)
        for output, value in ((dh0, job.h), (dc0, job.c)):
            if output:
                builder.copy(output, value)
        # The gradients of the padding are zeros, but its values may be NaN.
        is_padded = sequences.lengths and any(cell.w_ih for cell in wanted)
        x = Padding(sequences).trimmed(self.x) if is_padded else self.x
        for direction, cell in enumerate(wanted):
            self._weight_gradients(cell, x, job.saved[direction], dgates[direction])
        if dx:
            total = self._writable(dx)
            for direction, weights in enumerate(self._cells):
                dprojection = dgates[direction, ..., : self._gates]
                multiply(builder, total, dprojection, weights.w_ih, *[total] * direction)
            builder.copy(dx, total)

    def _weight_gradients(
        self, wanted: CellWeights[Region | None], x: Region, saved: Region, dgates: Region
    ) -> None:
        builder, gates, hidden = self._builder, self._gates, self._hidden
        dprojection, old_h = dgates[..., :gates], saved[..., saved.shape[-1] - self._width :]
        if wanted.w_ih:
            sum_outer_products(builder, wanted.w_ih, dprojection, x)
        if wanted.b_ih:
            builder.reduce("sum", wanted.b_ih[None, None], dprojection)
        if wanted.b_ih and wanted.b_hh:
            builder.copy(wanted.b_hh, wanted.b_ih)
        elif wanted.b_hh:
            builder.reduce("sum", wanted.b_hh[None, None], dprojection)
        is_gru = self._command.cell == "gru"
        plain = gates - is_gru * hidden
        if wanted.w_hh:
            sum_outer_products(builder, wanted.w_hh[:plain], dgates[..., :plain], old_h)
        # A GRU's reset gate stands either before or after the candidate's rows of w_hh.
        if wanted.w_hh and is_gru:
            dproduct = dgates[..., gates:] if self._scales_product else dgates[..., plain:]
            factor = old_h if self._scales_product else split(saved, 5)[3]
            sum_outer_products(builder, wanted.w_hh[plain:], dproduct, factor)
        if wanted.b_hh and self._scales_product:
            builder.reduce("sum", wanted.b_hh[None, None, plain:], dgates[..., gates:])

    def _job(self, y: Region, saved: Region, h: Region | None, c: Region | None) -> Recurrence:
        h, c = self._state(h, self._width), self._state(c, self._hidden)
        return Recurrence(self._command, self._cells, y, saved, h, c, self._sequences.lengths)

    def _state(self, given: Region | None, features: int) -> Region:
        shape, real = (len(self._cells), self._sequences.batch, features), self._sequences.real
        return self._builder.copied(given, real) if given else self._builder.filled(shape, real, 0)

    def _rows(self, width: int) -> Region:
        sequences = self._sequences
        shape = (len(self._cells), sequences.steps, sequences.batch, width)
        return self._builder.scratch(shape, sequences.real)

    def _rows_of_gates(self) -> Region:
        """Scratch for the gates, and for the product that a GRU's reset gate scales."""
        return self._rows(self._gates + self._scales_product * self._hidden)

    def _has_dense_rows(self, x: Region) -> bool:
        return x.dtype is self._sequences.real and (x.strides[-1] == 1 or x.shape[-1] < 2)

    def _readable(self, x: Region) -> Region:
        return x if self._has_dense_rows(x) else self._builder.copied(x, self._sequences.real)

    def _writable(self, y: Region) -> Region:
        """Returns `y`, or scratch that the caller must then copy to `y`."""
        return (
            y if self._has_dense_rows(y) else self._builder.scratch(y.shape, self._sequences.real)
        )

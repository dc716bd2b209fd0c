"""One step of each kind of cell and its gradient, in maps and products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc import cmd
from nnc.backends.lowering.recurrence.sequences import (
    Sequences,
    multiply,
    split,
    sum_outer_products,
)
from nnc.backends.region import Region
from nnc.commands.recurrence import ACTIVATIONS, CellWeights

GATE, CANDIDATE, OUTPUT = range(3)  # positions in `cmd.recurrent.functions`


class Cell:
    """Methods that compute a value return it in new scratch memory."""

    def __init__(
        self, sequences: Sequences, command: cmd.recurrent, weights: CellWeights[Region]
    ) -> None:
        self._builder, self._real = sequences.builder, sequences.real
        self._command, self._weights = command, weights
        self._hidden = weights.w_hh.shape[0] // len(command.gates)

    @property
    def matrices(self) -> list[Region]:
        """The weights that a step multiplies with."""
        w_hh, w_hr = self._weights.w_hh, self._weights.w_hr
        return [w_hh, w_hr or w_hh]

    def parts(self, saved: Region) -> tuple[Region, Region, Region]:
        """Splits saved rows into the gates, the cell's own extra value, and the old h."""
        gates = self._weights.w_hh.shape[0]
        end = gates + self._hidden * (self._command.cell != "rnn")
        return saved[..., :gates], saved[..., gates:end], saved[..., end:]

    def step(self, gates: Region, h: Region, c: Region) -> tuple[Sequence[Region], Region | None]:
        """Completes `gates`, and returns the new states and the extra value to save."""
        raise NotImplementedError

    def reverse(
        self, dgates: Region, gates: Region, extra: Region, h: Region, dh: Region, dc: Region
    ) -> Sequence[Region]:
        """Writes `dgates`, and returns the gradients of the old states."""
        raise NotImplementedError

    def write_own_gradients(
        self, wanted: CellWeights[Region | None], saved: Region, dgates: Region, dh: Region
    ) -> None:
        """Writes the gradients of weights that other cells lack, from the values of all steps."""

    def _by_gate(self, stacked: Region) -> dict[str, Region]:
        names = self._command.gates
        return dict(zip(names, split(stacked, len(names)), strict=True))

    def _map(self, formula: str, inputs: Sequence[Region], *scalars: float) -> Region:
        y = self._builder.scratch(inputs[0].shape, self._real)
        self._builder.map(formula, y, inputs, *scalars)
        return y

    def _times(self, a: Region, b: Region) -> Region:
        return self._map("ewprod", [a, b])

    def _plus(self, a: Region, b: Region) -> Region:
        return self._map("ewsum", [a, b])

    def _one_minus(self, x: Region) -> Region:
        return self._map("affine", [x], -1, 1)

    def _product(self, a: Region, b: Region, *addends: Region) -> Region:
        c = self._builder.scratch((*a.shape[:-1], b.shape[1]), self._real)
        multiply(self._builder, c, a, b, *addends)
        return c

    def _clipped(self, function: int, x: Region) -> Region:
        bound = self._command.clip
        return x if bound is None or function == OUTPUT else self._map("clamp", [x], -bound, bound)

    def _activated(self, function: int, x: Region) -> Region:
        (name, alpha, beta), x = self._command.functions[function], self._clipped(function, x)
        match name:
            case "softsign":
                return self._map("divide", [x, self._map("affine", [self._map("abs", [x])], 1, 1)])
            case "thresholded_relu":
                return self._map("clamp_gradient", [x, x], alpha, math.inf)
            case "scaled_tanh":
                return self._map(
                    "scale", [self._map("tanh", [self._map("scale", [x], beta)])], alpha
                )
        return self._map(name, [x], *(alpha, beta)[: len(ACTIVATIONS[name])])

    def _through(self, function: int, dy: Region, x: Region) -> Region:
        """Takes a gradient back through `_activated(function, x)`."""
        (name, alpha, beta), z = self._command.functions[function], self._clipped(function, x)
        match name:
            case "sigmoid" | "tanh":
                dz = self._map(f"{name}_gradient", [dy, self._map(name, [z])])
            case "softsign":
                divisor = self._map("affine", [self._map("abs", [z])], 1, 1)
                dz = self._map("divide", [dy, self._times(divisor, divisor)])
            case "thresholded_relu":
                dz = self._map("clamp_gradient", [dy, z], alpha, math.inf)
            case "affine":
                dz = self._map("scale", [dy], alpha)
            case "scaled_tanh":
                squashed = self._map("tanh", [self._map("scale", [z], beta)])
                dz = self._map("scale", [self._map("tanh_gradient", [dy, squashed])], alpha * beta)
            case _:
                scalars = (alpha, beta)[: len(ACTIVATIONS[name])]
                dz = self._map(f"{name}_gradient", [dy, z], *scalars)
        bound = self._command.clip or math.inf
        return dz if z is x else self._map("clamp_gradient", [dz, x], -bound, bound)


class Plain(Cell):
    def step(self, gates: Region, h: Region, c: Region) -> tuple[Sequence[Region], Region | None]:
        multiply(self._builder, gates, h, self._weights.w_hh.permute((1, 0)), gates)
        return [self._activated(GATE, gates)], None

    def reverse(
        self, dgates: Region, gates: Region, extra: Region, h: Region, dh: Region, dc: Region
    ) -> Sequence[Region]:
        self._builder.copy(dgates, self._through(GATE, dh, gates))
        return [self._product(dgates, self._weights.w_hh)]


class Gru(Cell):
    @property
    def matrices(self) -> list[Region]:
        """The rows of w_hh for the two gates, and those for the candidate."""
        return [self._weights.w_hh[: 2 * self._hidden], self._weights.w_hh[2 * self._hidden :]]

    def step(self, gates: Region, h: Region, c: Region) -> tuple[Sequence[Region], Region | None]:
        builder, b_hh, z = self._builder, self._weights.b_hh, self._by_gate(gates)
        w_gates, w_candidate = (matrix.permute((1, 0)) for matrix in self.matrices)
        both = gates[..., : 2 * self._hidden]
        if self._command.linear_before_reset:
            biases = [b_hh] if b_hh else []
            multiply(builder, both, h, w_gates, both, *(b[: 2 * self._hidden] for b in biases))
            term = self._product(h, w_candidate, *(b[2 * self._hidden :] for b in biases))
            builder.map("ewsum", z["n"], [z["n"], self._times(self._activated(GATE, z["r"]), term)])
        else:
            multiply(builder, both, h, w_gates, both)
            term = self._times(self._activated(GATE, z["r"]), h)
            multiply(builder, z["n"], term, w_candidate, z["n"])
        inputs = [self._activated(CANDIDATE, z["n"]), h, self._activated(GATE, z["z"])]
        return [self._map("blend", inputs)], term

    def reverse(
        self, dgates: Region, gates: Region, extra: Region, h: Region, dh: Region, dc: Region
    ) -> Sequence[Region]:
        builder, (w_gates, w_candidate) = self._builder, self.matrices
        z, dz = self._by_gate(gates), self._by_gate(dgates[..., : 3 * self._hidden])
        r, update = self._activated(GATE, z["r"]), self._activated(GATE, z["z"])
        dupdate = self._times(dh, self._map("sub", [h, self._activated(CANDIDATE, z["n"])]))
        dn = self._through(CANDIDATE, self._times(dh, self._one_minus(update)), z["n"])
        if self._command.linear_before_reset:
            builder.map("ewprod", dterm := dgates[..., 3 * self._hidden :], [dn, r])
            dr, through_n = self._times(dn, extra), self._product(dterm, w_candidate)
        else:
            dterm = self._product(dn, w_candidate)
            dr, through_n = self._times(dterm, h), self._times(dterm, r)
        builder.copy(dz["r"], self._through(GATE, dr, z["r"]))
        builder.copy(dz["z"], self._through(GATE, dupdate, z["z"]))
        builder.copy(dz["n"], dn)
        both = dgates[..., : 2 * self._hidden]
        return [self._product(both, w_gates, through_n, self._times(dh, update))]


class Lstm(Cell):
    def step(self, gates: Region, h: Region, c: Region) -> tuple[Sequence[Region], Region | None]:
        builder, z, w_hr = self._builder, self._by_gate(gates), self._weights.w_hr
        multiply(builder, gates, h, self._weights.w_hh.permute((1, 0)), gates)
        if self._command.is_standard:
            h, new_c = builder.like(c), builder.like(c)
            builder.map("lstm_cell", [h, new_c], [*(z[name] for name in "ifgo"), c])
        else:
            for name in "if":
                builder.copy(z[name], self._peeping(z[name], name, c))
            new_c = self._new_c(z, c)
            builder.copy(z["o"], self._peeping(z["o"], "o", new_c))
            h = self._output(z, new_c)
        return [self._product(h, w_hr.permute((1, 0))) if w_hr else h, new_c], c

    def reverse(
        self, dgates: Region, gates: Region, extra: Region, h: Region, dh: Region, dc: Region
    ) -> Sequence[Region]:
        z, dz, w_hr = self._by_gate(gates), self._by_gate(dgates), self._weights.w_hr
        dh = self._product(dh, w_hr) if w_hr else dh
        if self._command.is_standard:
            outputs = [*(dz[name] for name in "ifgo"), earlier := self._builder.like(dc)]
            inputs = [*(z[name] for name in "ifgo"), extra, dh, dc]
            self._builder.map("lstm_cell_gradient", outputs, inputs)
        else:
            earlier = self._gate_gradients(dz, z, extra, dh, dc)
        return [self._product(dgates, self._weights.w_hh), earlier]

    def write_own_gradients(
        self, wanted: CellWeights[Region | None], saved: Region, dgates: Region, dh: Region
    ) -> None:
        if not (wanted.w_hr or wanted.w_ch):
            return
        gates, c, _ = self.parts(saved)
        z, dz = self._by_gate(gates), self._by_gate(dgates)
        new_c = self._new_c(z, c)
        if wanted.w_hr:
            sum_outer_products(self._builder, wanted.w_hr, dh, self._output(z, new_c))
        for name, dw in self._by_peephole(wanted.w_ch).items():
            terms = self._times(dz[name], new_c if name == "o" else c)
            self._builder.reduce("sum", dw[None, None], terms)

    def _by_peephole(self, stacked: Region | None) -> dict[str, Region]:
        names = self._command.gates.replace("g", "")
        return dict(zip(names, split(stacked, 3), strict=True)) if stacked else {}

    def _peeping(self, x: Region, gate: str, factor: Region) -> Region:
        """Adds the product of `factor` and a gate's peephole to `x`, if there are peepholes."""
        peephole = self._by_peephole(self._weights.w_ch).get(gate)
        return self._plus(x, self._times(factor, peephole)) if peephole else x

    def _input_and_forget(self, z: dict[str, Region]) -> tuple[Region, Region]:
        i = self._activated(GATE, z["i"])
        return i, self._one_minus(i) if self._command.input_forget else self._activated(
            GATE, z["f"]
        )

    def _new_c(self, z: dict[str, Region], c: Region) -> Region:
        i, f = self._input_and_forget(z)
        return self._plus(self._times(f, c), self._times(i, self._activated(CANDIDATE, z["g"])))

    def _output(self, z: dict[str, Region], new_c: Region) -> Region:
        return self._times(self._activated(GATE, z["o"]), self._activated(OUTPUT, new_c))

    def _gate_gradients(
        self, dz: dict[str, Region], z: dict[str, Region], c: Region, dh: Region, dc: Region
    ) -> Region:
        """Writes `dz`, and returns the gradient of the old c."""
        builder, new_c = self._builder, self._new_c(z, c)
        (i, f), g = self._input_and_forget(z), self._activated(CANDIDATE, z["g"])
        do = self._times(dh, self._activated(OUTPUT, new_c))
        builder.copy(dz["o"], self._through(GATE, do, z["o"]))
        dsquashed = self._times(dh, self._activated(GATE, z["o"]))
        dc = self._peeping(self._plus(dc, self._through(OUTPUT, dsquashed, new_c)), "o", dz["o"])
        if self._command.input_forget:
            g = self._map("sub", [g, c])
            builder.fill(dz["f"], 0)
        else:
            builder.copy(dz["f"], self._through(GATE, self._times(dc, c), z["f"]))
        builder.copy(dz["i"], self._through(GATE, self._times(dc, g), z["i"]))
        builder.copy(dz["g"], self._through(CANDIDATE, self._times(dc, i), z["g"]))
        return self._peeping(self._peeping(self._times(dc, f), "i", dz["i"]), "f", dz["f"])


CELLS = {"lstm": Lstm, "gru": Gru, "rnn": Plain}

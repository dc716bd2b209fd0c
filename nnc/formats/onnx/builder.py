"""The graph under construction, with what is known of its values."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core.dims import floats
from nnc.core.dtypes import Array, DType, as_dtype
from nnc.core.shapes import Shape
from nnc.formats.onnx.evaluation import Evaluator, Known, settled
from nnc.formats.onnx.float_arithmetic import before_rounding
from nnc.ir import builder
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind


class Builder:
    def __init__(self, reserved: Collection[str]) -> None:
        """`reserved` has the model's own names, which symbols made along the way must avoid."""
        self.graph = builder.Builder()
        self._reserved = reserved
        self._evaluator = Evaluator(self.graph)
        self._literals: dict[Hashable, Symbol] = {}

    def apply(self, command: Command, *inputs: Symbol | None) -> Symbol:
        """The one required output of `command`."""
        result: Symbol = self.graph.add(command, inputs)
        return result

    def make(self, command: Command, shape: Shape, dtype: DType) -> Symbol:
        """The output of a command without inputs, such as `arange`."""
        result: Symbol = self.graph.add(command, [], {"shape": shape, "dtype": dtype})
        return result

    def cast(self, x: Symbol, dtype: DType) -> Symbol:
        return x if x.dtype is dtype else self.apply(cmd.datatype_conversion(dtype), x)

    def constant(self, value: Any, dtype: DType | None = None, name: str = "") -> Symbol:
        """A symbol for a number, an array, or sizes, which may be named. Equal ones are shared."""
        array = np.asarray(value)
        dtype = dtype or as_dtype(array.dtype)
        array = settled(array, dtype)
        names_sizes = array.dtype == object
        # By text or by bytes, either of which tells 0.0 from -0.0.
        key = (array.shape, dtype, repr(array.tolist()) if names_sizes else array.tobytes())
        if key not in self._literals:
            if names_sizes:
                self._literals[key] = self._sizes(array, dtype)
                self._evaluator.note(self._literals[key], Known(array))
            else:
                self._literals[key] = self.graph.constant(name or self._unused_name(), array)
        return self._literals[key]

    def known(self, symbol: Symbol) -> Known | None:
        return self._evaluator.value(symbol)

    def required(self, symbol: Symbol, what: str) -> Known:
        return self._evaluator.required(symbol, what)

    def reads_data(self, symbol: Symbol) -> bool:
        return self._evaluator.reads_data(symbol)

    def simplest(self, symbol: Symbol, name: str) -> Symbol:
        """A known value in place of the nodes that compute it."""
        value = self.known(symbol) if symbol.kind is Kind.COMPUTED else None
        if not value or value.is_trained:
            return symbol
        # As data, a float may be infinite or NaN where no size could be, so its nodes stay.
        entries = value.array.flat if value.names_sizes else ()
        if any(floats.involves_floats(before_rounding(entry)[1]) for entry in entries):
            return symbol
        return self.constant(value.array, symbol.dtype, name)

    def _sizes(self, array: Array, dtype: DType) -> Symbol:
        if array.size == 1:
            rounded_to, unrounded = before_rounding(array.item())
            value = unrounded if rounded_to is dtype else array.item()  # `set` rounds too
            return self.make(cmd.set(value), array.shape, dtype)
        joined = self.apply(cmd.concat(), *(self.constant([size], dtype) for size in array.flat))
        return joined if array.ndim == 1 else joined.reshape(array.shape)

    def _unused_name(self) -> str:
        name = f"constant#{len(self._literals)}"
        while name in self._reserved or name in self.graph:
            name += "'"
        return name

"""The graph under construction, with its constants and the values that are known on import."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core import dims
from nnc.core.dims import floats
from nnc.core.dtypes import Array, DType, as_dtype
from nnc.core.shapes import Shape
from nnc.formats.onnx.computed_sizes import ComputedSizes
from nnc.formats.onnx.constant_propagation import (
    ConstantPropagator,
    InputValues,
    KnownValue,
    concretize,
)
from nnc.formats.onnx.float_arithmetic import before_rounding
from nnc.ir import builder
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind


class _Graph(builder.Builder):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: set[Symbol] = set()
        """The arguments of bodies. Their nodes only stand in for data, and must not be followed."""

    def producer(self, symbol: Symbol) -> Node[Symbol] | None:
        return None if symbol in self.arguments else super().producer(symbol)


class Builder:
    def __init__(
        self, reserved: Collection[str], inputs: InputValues | None = None, assumes: bool = True
    ) -> None:
        """`reserved` holds the model's own names, which generated names must avoid."""
        self.graph = _Graph()
        self._assumes = assumes
        self.assumed: set[str] = set()
        """The named dimensions in the conditions that were given to `assume`."""
        self._reserved = reserved
        self.values = ConstantPropagator(self.graph, inputs)
        self.computed = ComputedSizes(self.values)
        self._literals: dict[Hashable, Symbol] = {}

    def apply(self, command: Command, *inputs: Symbol | None) -> Symbol:
        """Adds a node, and returns its one required output."""
        result: Symbol = self.graph.add(command, inputs)
        return result

    def make(self, command: Command, shape: Shape, dtype: DType) -> Symbol:
        """Adds a node that has no inputs, such as `arange`, and returns its output."""
        result: Symbol = self.graph.add(command, [], {"shape": shape, "dtype": dtype})
        return result

    def cast(self, x: Symbol, dtype: DType) -> Symbol:
        return x if x.dtype is dtype else self.apply(cmd.datatype_conversion(dtype), x)

    def constant(self, value: Any, dtype: DType | None = None, name: str = "") -> Symbol:
        """Returns a symbol for a number, an array or symbolic sizes. Equal constants share one."""
        array = np.asarray(value)
        dtype = dtype or as_dtype(array.dtype)
        array = concretize(array, dtype)
        names_sizes = array.dtype == object
        # Both the text and the bytes distinguish 0.0 from -0.0, which `==` would not.
        key = (array.shape, dtype, repr(array.tolist()) if names_sizes else array.tobytes())
        known = self._literals.get(key)
        # The graph loses the symbols of a body, and those of a trace that it takes back.
        if known is None or self.graph.symbols.get(known.name) is not known:
            if names_sizes:
                self._literals[key] = self._sizes(array, dtype)
                self.values.record(self._literals[key], KnownValue(array))
            else:
                is_free = name and name not in self.graph
                self._literals[key] = self.graph.constant(
                    name if is_free else self._unused_name(), array
                )
        return self._literals[key]

    def assume(self, condition: dims.Size) -> bool:
        """The truth to assume of a condition on named sizes, where a graph cannot leave it open."""
        self.assumed |= dims.names(condition)
        return self._assumes

    def fold(self, symbol: Symbol, name: str) -> Symbol:
        """Constant folding: returns a constant if the value of `symbol` is known, else `symbol`."""
        value = self.values.value(symbol) if symbol.kind is Kind.COMPUTED else None
        if not value or value.is_trained:
            return symbol
        # A float expression may be infinite or NaN at run time. That is valid in a tensor but an
        # error in a size, so its nodes stay.
        entries = value.array.flat if value.names_sizes else ()
        if any(floats.involves_floats(before_rounding(entry)[1]) for entry in entries):
            return symbol
        return self.constant(value.array, symbol.dtype, name)

    def _sizes(self, array: Array, dtype: DType) -> Symbol:
        """Builds a tensor of symbolic sizes, from one `set` node for each entry."""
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

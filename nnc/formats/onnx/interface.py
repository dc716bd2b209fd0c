"""How a model's sequences and optionals appear among the inputs and outputs of its graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnc.core.dtypes import Array, DType
from nnc.core.shapes import Spec
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.constant_propagation import InputType
from nnc.formats.onnx.sequences import Listed, Maybe, OnnxValue, Stacked, as_sequence
from nnc.ir.symbols import Symbol


def add_input(builder: Builder, name: str, given: InputType) -> OnnxValue:
    if given is None:
        return Maybe()
    if isinstance(given, Spec):
        return builder.graph.input(name, *given)
    return Listed(tuple(builder.graph.input(f"{name}.{i}", *spec) for i, spec in enumerate(given)))


def input_tensors(name: str, value: Any) -> dict[str, Any]:
    """What a run must feed for an input that `add_input` has declared."""
    if isinstance(value, list):
        return {f"{name}.{i}": item for i, item in enumerate(value)}
    return {} if value is None else {name: value}


def output_tensors(builder: Builder, name: str, value: OnnxValue) -> dict[str, Symbol]:
    if isinstance(value, Symbol):
        return {name: value}
    if isinstance(value, Maybe):
        inner = output_tensors(builder, name, value.value) if value.value else {}
        return {f"{name}.present": value.present or builder.constant(False), **inner}
    sequence = as_sequence(value)
    if isinstance(sequence, Listed):
        items = {f"{name}.{i}": item for i, item in enumerate(sequence.items)}
        return items or {f"{name}.stacked": builder.constant([], DType.FLOAT32)}
    if isinstance(sequence, Stacked):
        return {f"{name}.stacked": sequence.stack}
    return {f"{name}.values": sequence.values, f"{name}.shapes": sequence.shapes}


def output_value(name: str, results: Mapping[str, Array]) -> Array | list[Array] | None:
    """Puts together again what `output_tensors` has taken apart."""
    if not results.get(f"{name}.present", np.True_):
        return None
    if name in results:
        return results[name]
    if (stack := results.get(f"{name}.stacked")) is not None:
        return list(map(np.asarray, stack))
    if (shapes := results.get(f"{name}.shapes")) is not None:
        ends = itertools.accumulate(map(math.prod, shapes))
        parts = np.split(results[f"{name}.values"], list(ends))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
    names = (f"{name}.{i}" for i in itertools.count())
    return [results[each] for each in itertools.takewhile(results.__contains__, names)]

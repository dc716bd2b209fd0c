"""What nnc records in the models that it exports, because ONNX has no place for it.

It is one entry of `metadata_props`, a JSON object:

    parameters     for each, whether it is `trainable`, and its `aliases`
    constants      the names of the other initializers
    states         for the input of each, its `output`, and any `initial` value that is one number
    preprocessing  for an input, its `image` or its `columns`
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from nnc.formats.onnx.protos import ModelProto
from nnc.ir.function import Function
from nnc.ir.values import Kind, variable_of

KEY = "nnc"


class OwnMetadata(NamedTuple):
    parameters: Mapping[str, Mapping[str, Any]]
    constants: Collection[str]
    states: Mapping[str, Mapping[str, Any]]
    preprocessing: Mapping[str, Mapping[str, Any]]


def record(
    model: ModelProto, function: Function, initializers: set[str], updates: Mapping[str, str]
) -> None:
    """`updates` names the output of each state."""
    parameters = {
        value.name: {"trainable": value.trainable, "aliases": variable_of(value).aliases}
        for value in function.variables
        if value.kind in (Kind.PARAMETER, Kind.UPDATED) and value.name in initializers
    }
    states: dict[str, dict[str, Any]] = {name: {"output": each} for name, each in updates.items()}
    for name, (_, initial, _) in function.states.items():
        if initial is not None and name not in initializers:
            states[name]["initial"] = initial.item()
    constants = sorted(initializers - parameters.keys() - states.keys())
    preprocessing = {name: how._asdict() for name, how in function.preprocessing.items()}
    recorded = OwnMetadata(parameters, constants, states, preprocessing)
    model.metadata_props.add(key=KEY, value=json.dumps(recorded._asdict()))


def read(model: ModelProto) -> OwnMetadata:
    """Returns empty tables for a model from another exporter."""
    entries = {entry.key: entry.value for entry in model.metadata_props}
    found = json.loads(entries.get(KEY, "{}"))
    parameters, constants, states, preprocessing = (found.get(k, {}) for k in OwnMetadata._fields)
    return OwnMetadata(parameters, set(constants), states, preprocessing)

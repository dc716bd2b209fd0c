"""The JSON Schema of graph files. It accepts all that load; `nnc check` checks shapes."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nnc.commands.framework import parameters, registry, slots
from nnc.commands.framework.base import Forward
from nnc.commands.framework.fields import Parameter
from nnc.commands.framework.parameters import Schema, list_schema, schema_of
from nnc.commands.optimizers import Optimizer
from nnc.core import shapes
from nnc.core.dtypes import DType
from nnc.formats.yaml.blocks import CONTROL_KEYS
from nnc.formats.yaml.syntax import SHORT_DTYPES, VERSION, is_dtype
from nnc.formats.yaml.weight_loader import INIT_OPTIONS
from nnc.graph import adapters
from nnc.ir.initializers import INITS
from nnc.ir.preprocessing import AUGMENT_KEYS, IMAGE_KEYS
from nnc.ir.views import VIEWS
from nnc.training.recipe import SETTINGS
from nnc.training.train_section import DECAYS


def _one_or_list(entry: Schema) -> Schema:
    return {"anyOf": [entry, list_schema(entry)]}


def _either(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


def _record(fields: Mapping[str, Schema], *required: str) -> Schema:
    closed = {"type": "object", "properties": dict(fields), "additionalProperties": False}
    return closed | ({"required": list(required)} if required else {})


def _mapping_of(entry: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": entry}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any_case(word: str) -> str:
    return "".join(f"[{each}{each.upper()}]" if each.isalpha() else each for each in word)


_ANY: Schema = {}
_NULL, _FLAG, _NUMBER = {"type": "null"}, {"type": "boolean"}, {"type": "number"}
_WHOLE = {"type": "integer", "minimum": 0}
# A name is taken as written, even if it looks like a number or a flag.
_NAME = {"type": ["string", "number", "boolean"]}
_SLOT = {"type": ["string", "number", "boolean", "null"]}
_SIZES = _one_or_list({"type": ["integer", "string"]})
_SHAPE = _one_or_list({"type": ["integer", "string"], "minimum": 0})
_DTYPE_NAMES = [dtype.value for dtype in DType]
_DTYPE_PATTERN = f"^({'|'.join(map(_any_case, [*_DTYPE_NAMES, *SHORT_DTYPES]))})$"
_DTYPE = _either({"enum": _DTYPE_NAMES}, {"type": "string", "pattern": _DTYPE_PATTERN})
_SIGNATURE = _either(_NULL, _one_or_list(_either(_NAME, {"type": "object"})))
_COMPUTE_DTYPE = _either(_DTYPE, _NULL)
_STORED = {
    "shape": _one_or_list(_WHOLE),
    "dtype": _DTYPE,
    "compute_dtype": _COMPUTE_DTYPE,
    "from": _NAME,
    "aliases": _one_or_list(_NAME),
}
_STATE = {"shape": _SHAPE, "dtype": _DTYPE, "update": _SLOT, "from": _NAME, "data": _ANY}
_INIT = {"init": _either({"enum": list(INITS)}, schema_of(parameters.number))}
_INIT |= dict.fromkeys(INIT_OPTIONS, _NUMBER)
_OUT = _record({"name": _SLOT, "shape": _SHAPE, "dtype": _DTYPE, "like": _NAME})
_ARGUMENT = {"type": "string", "pattern": r"\$"}
# Other parsers take some of our numbers for text, such as 1e-5, 1_000 and inf.
_NUMERALS = (r"[0-9][0-9a-fA-Fxo_.+-]*", _any_case("inf"), _any_case("nan"))
_ARITHMETIC = r"[0-9] *([-+*/]|or )|\("
_NUMERAL = {"type": "string", "pattern": rf"^[-+]?\.?({'|'.join(_NUMERALS)})$|{_ARITHMETIC}"}


def schema(commands: Iterable[type[Forward]] | None = None) -> Schema:
    """A draft-07 schema for files that use these commands, by default all that are known."""
    if commands is None:
        commands = map(registry.declaration_of, registry.known_names())
    declarations = list(commands)
    names = _one_or_list(_NAME)
    block = {"arguments": _SIGNATURE, "inputs": names, "outputs": names}
    block |= {"collect": _either(_NULL, names), **_section_references("block_")}
    fixed = {
        "nnc": {"const": VERSION, "description": "The format's version."},
        "arguments": _SIGNATURE,
        "blocks": _mapping_of(_either(_NULL, _record(block))),
    }
    sections = {
        "inputs": _inputs(),
        "weights": _SLOT,
        "compute_dtype": _COMPUTE_DTYPE,
        "seed": _WHOLE,
        "outputs": _SIGNATURE,
    }

    def top_level(prefix: str) -> dict[str, Schema]:
        own = {name: _lenient(each, bool(prefix)) for name, each in sections.items()}
        train = _lenient(_training(declarations, prefix), bool(prefix), is_value=False)
        return {**own, **_section_references(prefix), "train": train}

    # A file with arguments may say `$name` at its top level, as any file may in a block.
    known = {name: _lenient(each, False) for name, each in fixed.items()} | top_level("block_")
    definitions = _definitions("", declarations) | _definitions("block_", declarations)
    whole = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nnc graph file",
        **_record(known | dict.fromkeys(_section_references(""), _ANY), "nnc", "outputs"),
        "if": {"required": ["arguments"]},
        "then": {"properties": _section_references("block_")},
        "else": {"properties": top_level("")},
        "definitions": {"numeral": _NUMERAL, "argument": _ARGUMENT, **definitions},
    }
    copy: Schema = json.loads(json.dumps(whole))  # so that a caller cannot edit our constants
    return copy


def _section_references(prefix: str) -> dict[str, Schema]:
    names = ("parameters", "constants", "states", "nodes")
    return {name: _reference(prefix + name) for name in names}


def _definitions(prefix: str, declarations: Sequence[type[Forward]]) -> dict[str, Schema]:
    """Defines the sections of the top level or, with a prefix, those inside a block."""
    parts = {
        "parameters": _mapping_of(_either(_NULL, _record(_STORED | _INIT | {"trainable": _FLAG}))),
        "constants": _mapping_of(_either(_NULL, _record(_STORED | {"data": _ANY}))),
        "states": _mapping_of(_record(_STATE | _INIT, "shape")),
        "nodes": _either(_NULL, _one_or_list(_reference(f"{prefix}node"))),
        "node": _node(declarations),
    }
    return {prefix + name: _lenient(part, in_block=bool(prefix)) for name, part in parts.items()}


def _node(declarations: Sequence[type[Forward]]) -> Schema:
    commands = _switch("cmd", {each.name: _command(each) for each in declarations})
    views = _switch("view", {name: _view(view) for name, view in VIEWS.items()})
    use = {"block": _NAME, "name": _NAME, "repeat": _WHOLE, "from": _WHOLE, "if": _FLAG}
    wiring = {"in": _one_or_list(_SLOT), "out": _one_or_list(_either(_SLOT, _OUT))}
    uses = {"properties": use, "required": ["block"], "dependencies": {"from": ["repeat"]}}
    is_view = {"required": ["view"], "not": {"required": ["block"]}}
    return {
        "type": "object",
        "properties": wiring,
        "if": {"required": ["cmd"]},
        "then": commands,
        "else": {"if": is_view, "then": views, "else": _with_control(uses)},
    }


def _with_control(uses: Schema) -> Schema:
    """Adds branches and loops to the schema of a block's use."""
    body = _either(_NAME, {"type": "object", "required": ["block"]})
    size = {"type": ["integer", "string", "null"], "minimum": 0}
    values = {"branches": _one_or_list(body), "over": _one_or_list(_SLOT), "reverse": _FLAG}
    values |= {"max_rounds": size, "length": size, "cond": _NAME, "case": _NAME, "limit": _NAME}
    values |= {"shapes": list_schema(list_schema(size)), "rounds": _NAME}
    for kind, (required, optional, others) in reversed(CONTROL_KEYS.items()):
        fields = dict.fromkeys(required, body) | dict.fromkeys(optional, _either(_NULL, body))
        fields |= {key: values[key] for key in (*required, *others) if key in values}
        uses = {
            "if": {"required": [kind], "not": {"required": ["block"]}},
            "then": _record({"in": _ANY, "out": _ANY, **fields}, *required),
            "else": uses,
        }
    return uses


def _switch(key: str, cases: Mapping[str, Schema]) -> Schema:
    """Returns the schema of a mapping whose other keys depend on the value of `key`."""
    return {
        "properties": {key: {"enum": list(cases)}},
        "allOf": [
            {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": case}
            for name, case in cases.items()
        ],
    }


def _command(declaration: type[Forward]) -> Schema:
    backward = _FLAG if declaration.backward_reads is not None else {"const": False}
    node = _with_parameters(declaration, {"in": _ANY, "out": _ANY, "backward": backward})
    inputs = slots.parse(declaration.inputs)
    fewest = max((count for count, slot in enumerate(inputs, 1) if not slot.optional), default=0)
    listed: Schema = {"description": declaration.inputs}
    if inputs and not slots.is_variadic(inputs):
        listed |= {"items": [_ANY] * len(inputs), "additionalItems": _NULL}
    forward: Schema = {"properties": {"in": listed}}
    if fewest > 1:
        listed |= {"type": "array", "minItems": fewest}
        forward |= {"required": ["in"]}
    return node | {"if": {"properties": {"backward": {"const": False}}}, "then": forward}


def _with_parameters(declaration: type[Forward], others: Mapping[str, Schema]) -> Schema:
    declared = declaration.parameters
    required = (name for name, each in declared.items() if each.default is inspect.Parameter.empty)
    described = {"cmd": {"description": inspect.cleandoc(declaration.__doc__ or "")}}
    fields = {name: _parameter(each) for name, each in declared.items()}
    return _record({**described, **others, **fields}, *required)


def _parameter(parameter: Parameter) -> Schema:
    try:
        default = {"default": json.loads(json.dumps(parameter.default, allow_nan=False))}
    except (TypeError, ValueError):  # there is none, or JSON cannot represent it
        default = {}
    accepted = _either(_DTYPE, _NULL) if is_dtype(parameter) else schema_of(parameter.convert)
    return accepted | default


def _view(view: Any) -> Schema:
    fields = dataclasses.fields(view)
    values = {f.name: _either(_NULL, _SIZES) if f.default is None else _SIZES for f in fields}
    required = (field.name for field in fields if field.default is dataclasses.MISSING)
    return _record({"view": _ANY, "in": _ANY, "out": _ANY, **values}, *required)


def _inputs() -> Schema:
    image = _record({key: schema_of(convert) for key, convert in IMAGE_KEYS.items()})
    names = _one_or_list(_NAME)
    columns = _either(names, _record({"except": names}, "except"))
    fields = {"shape": _SHAPE, "dtype": _DTYPE, "image": _either(_NULL, image), "columns": columns}
    return _mapping_of(_record(fields, "shape"))


def _training(declarations: Sequence[type[Forward]], prefix: str) -> Schema:
    optimizers = {
        each.name: _with_parameters(each, {})
        for each in declarations
        if issubclass(each, Optimizer)
    }
    with_parameters = {"type": "object", "required": ["cmd"], **_switch("cmd", optimizers)}
    optimizer = _either({"enum": list(optimizers)}, with_parameters)
    groups = {"type": "object", "additionalProperties": _either(_NULL, optimizer)}
    patterns = _either(_NULL, _one_or_list(_NAME))
    lora = {key: schema_of(convert) for key, convert in adapters.SETTINGS.items()}
    augment = {key: schema_of(convert) for key, convert in AUGMENT_KEYS.items()}
    source = _either(_NAME, _record({"file": _NAME, "from": _NAME}, "file"))
    data = _either(_NAME, {"type": "object", "additionalProperties": source})
    options = {key: _NUMBER for keys in DECAYS.values() for key in keys}
    schedule = _record({"warmup": _WHOLE, "decay": {"enum": list(DECAYS)}, **options})
    fields = {
        "inputs": _inputs(),
        **_section_references(prefix),
        **{key: schema_of(convert) for key, convert in SETTINGS.items() if key != "seed"},
        "loss": _NAME,
        "optimizer": _either(optimizer, groups),
        "data": data,
        "validation": _either(_NULL, data),
        "schedule": _either(_NULL, schedule),
        "freeze": patterns,
        "unfreeze": patterns,
        "lora": _either(
            patterns, _record({"weights": patterns, "train": patterns, **lora}, "weights")
        ),
        "augment": _either(_NULL, _record(augment)),
        "metrics": _SIGNATURE,
        "monitor": _SLOT,
    }
    return _record(fields, "optimizer", "data")


def _lenient(strict: Any, in_block: bool, is_value: bool = True) -> Any:
    """Loosens a schema to accept text for numbers and, in a block, `$name` for any value."""
    if isinstance(strict, list):
        return [_lenient(each, in_block, is_value) for each in strict]
    if not isinstance(strict, dict):
        return strict
    loose = dict(strict)
    for key in strict.keys() & {"items", "additionalProperties", "anyOf", "allOf", "then", "else"}:
        loose[key] = _lenient(strict[key], in_block, key in ("items", "additionalProperties"))
    if "properties" in strict:
        loose["properties"] = {k: _lenient(v, in_block) for k, v in strict["properties"].items()}
    if in_block and strict.get("additionalProperties") is False:
        loose["patternProperties"] = {_ARGUMENT["pattern"]: _ANY}
    kinds = set(shapes.listed(strict.get("type", ())))
    others = [_reference("numeral")] * bool(kinds & {"number", "integer"} and "string" not in kinds)
    others += [_reference("argument")] * (in_block and is_value and bool(strict))
    notes = {key: loose.pop(key) for key in ("description", "default") if key in loose}
    return notes | (_either(loose, *others) if others and loose else loose)

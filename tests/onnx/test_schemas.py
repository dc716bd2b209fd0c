"""nnc's table of operator schemas says what onnx and ONNX Runtime say. Run this to write it."""

import functools
import itertools
import json

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from nnc.formats.onnx import protos
from nnc.formats.onnx.schemas import NEWEST_OPSET, TABLE, find_schema
from nnc.formats.onnx.translator import OPERATORS

# ONNX Runtime's optimiser writes these in the standard domain, in opsets that lack them.
UNOFFICIAL = ("LayerNormalization", "SimplifiedLayerNormalization")


def slots(least, most, formals):
    optional = [f.name for f in formals if f.option.name == "Optional"]
    return [least, most, [formal.name for formal in formals], *[optional] * bool(optional)]


def attribute(declared):
    default = onnx.AttributeProto.FromString(declared._default_value)
    if default.type == onnx.AttributeProto.UNDEFINED:
        return [declared.type.name, *[True] * declared.required]
    return [declared.type.name, False, onnx.helper.get_attribute_value(default)]


def signature(schema):
    return [
        slots(schema.min_input, schema.max_input, schema.inputs),
        slots(schema.min_output, schema.max_output, schema.outputs),
        {name: attribute(declared) for name, declared in sorted(schema.attributes.items())},
    ]


@functools.cache
def runtime_schemas():
    """ONNX Runtime's own operators, all of which have the version 1."""
    first = (each for each in get_all_operator_schema() if each.since_version == 1)
    own = (each for each in first if each.domain == "com.microsoft" or each.name in UNOFFICIAL)
    return {f"{each.domain}.{each.name}".lstrip("."): each for each in own}


def schemas_by_opset(name):
    opsets = range(OPERATORS[name].since, NEWEST_OPSET + 1)
    own = dict.fromkeys(opsets, runtime_schemas()[name]) if name in runtime_schemas() else {}
    domain, _, bare = name.rpartition(".")
    return own | {
        n: onnx.defs.get_schema(bare, n, domain) for n in opsets if onnx.defs.has(bare, n, domain)
    }


def table_text():
    """One line for each run of versions that differ only in their dtypes or their meaning."""
    entries = []
    for name in sorted(OPERATORS):
        versions = {each.since_version: each for each in schemas_by_opset(name).values()}
        runs = itertools.groupby(versions.values(), signature)
        rows = [[[each.since_version for each in run], *shared] for shared, run in runs]
        lines = ",\n  ".join(json.dumps(row, default=bytes.decode) for row in rows)
        entries.append(f'"{name}": [\n  {lines}]')
    return "{\n" + ",\n".join(entries) + "\n}\n"


def test_the_table_is_up_to_date():
    assert TABLE.read_text() == table_text(), "run `python -m tests.onnx.test_schemas`"


def test_each_opset_finds_its_own_version():
    for name, operator in OPERATORS.items():
        expected = {n: each.since_version for n, each in schemas_by_opset(name).items()}
        found = {n: find_schema(name, n) for n in range(operator.since, NEWEST_OPSET + 1)}
        assert {n: each.since_version for n, each in found.items() if each} == expected


def test_the_message_classes_are_those_of_the_package():
    for name in protos.__all__:
        assert getattr(protos, name) is getattr(onnx, name)


if __name__ == "__main__":
    TABLE.write_text(table_text())

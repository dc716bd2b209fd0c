"""Plays the known-answer cases. README.md gives their format."""

import collections
import functools
import json
import math
from pathlib import Path

import numpy as np
import pytest

import nnc
from tests.targets import read

FILES = sorted(Path(__file__).parent.glob("*.json"))
CASES = {
    f"{file.stem}: {case['name']}": case for file in FILES for case in json.loads(file.read_text())
}


def parameter(title):
    operands = filter(None, CASES[title]["inputs"] + CASES[title]["outputs"])
    large = any(math.prod(operand["shape"]) > 1_000_000 for operand in operands)
    return pytest.param(title, marks=[pytest.mark.large] if large else [])


def decoded(values):
    return [float(value) if isinstance(value, str) else value for value in values]


def initial_values(operand):
    dtype, size = np.dtype(operand.get("dtype", "float32")), math.prod(operand["shape"])
    match operand:
        case {"data": data}:
            flat = np.array(decoded(data), dtype)
        case {"linspace": [first, last]}:
            flat = np.linspace(first, last, size).astype(dtype)
        case {"wave": [height, frequency]}:
            flat = (height * np.sin(frequency * np.arange(size))).astype(dtype)
        case _:
            (value,) = decoded([operand.get("fill", "nan" if dtype.kind == "f" else 113)])
            flat = np.broadcast_to(np.array(value, dtype), size)
    return flat.reshape(operand["shape"])


@functools.lru_cache(maxsize=1)
def input_values(title):
    return [operand and initial_values(operand) for operand in CASES[title]["inputs"]]


def views(operands, buffers):
    return [
        buffer.view(**operand["view"]) if operand and "view" in operand else buffer
        for operand, buffer in zip(operands, buffers, strict=True)
    ]


def assert_holds(buffer, values):
    bits = f"u{values.itemsize}"
    assert np.array_equal(read(buffer).view(bits), values.view(bits)), "the buffer was changed"


def assert_expected(buffer, operand, case):
    answers = operand.get("expect_at") or dict(enumerate(operand["expect"]))
    assert "expect_at" in operand or len(answers) == buffer.size
    found = read(buffer).ravel()[list(map(int, answers))]
    expected = np.array(decoded(answers.values()))
    if buffer.dtype.is_float:
        tolerances = {"rtol": case.get("rtol", 1e-5), "atol": case.get("atol", 1e-6)}
        np.testing.assert_allclose(found.astype(np.float64), expected, **tolerances)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("title", [parameter(title) for title in CASES])
def test_case(title, target):
    case, values = CASES[title], input_values(title)
    inputs = [None if array is None else target.tensor(array) for array in values]
    outputs = [
        out and (inputs[out["alias"]] if "alias" in out else target.tensor(initial_values(out)))
        for out in case["outputs"]
    ]

    def execute():
        command = nnc.command(case["cmd"], **case.get("params", {}))
        operands = views(case["inputs"], inputs), views(case["outputs"], outputs)
        target.execute(command.backward if case.get("backward") else command, *operands)

    written = [(out, buffer) for out, buffer in zip(case["outputs"], outputs, strict=True) if out]
    if case.get("error"):
        before = [read(buffer).copy() for _, buffer in written]
        with pytest.raises(getattr(nnc, case["error"])):
            execute()
        for (_, buffer), array in zip(written, before, strict=True):
            assert_holds(buffer, array)
        return

    assert written or case["cmd"] == "noop"
    execute()
    for operand, buffer in written:
        assert_expected(buffer, operand, case)
    for buffer, array in zip(inputs, values, strict=True):
        if buffer is not None and not any(buffer is output for output in outputs):
            assert_holds(buffer, array)


def test_no_case_is_lost_or_hidden_by_another_of_its_name():
    counts = collections.Counter(title.partition(":")[0] for title in CASES)
    assert counts == {file.stem: len(json.loads(file.read_text())) for file in FILES}
    assert counts.keys() == {"commands", "pitfalls", "published"}

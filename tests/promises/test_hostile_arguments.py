"""Any argument, however wrong, is either accepted or refused with an `nnc.Error`."""

import contextlib
import functools
import re

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.commands.trial import small_trials
from tests.samples import SAMPLES

pytestmark = pytest.mark.one_isa

LOOP = []
LOOP.append(LOOP)
HOSTILE = [
    *[None, True, -1, 0, 2**63, -(2**63) - 1, 10**400, 10**5000, 0.5, np.nan, np.inf, 1j],
    *[
        "",
        "x",
        "\0",
        "\ud800",
        "*".join(["9" * 3000] * 2),
        b"x",
        object(),
        object,
        np.floating,
        len,
        ...,
        slice(0.5),
    ],
    *[[], [[]], [None], [-1], [2**63], [1] * 99, [[1], [2, 3]], ["x"], LOOP, range(10**30)],
    *[{}, {"x": None}, {1: 2}, {1}, iter([1]), np.dtype("f4, f4")],
    *[np.zeros(0), np.zeros((2, 2)), np.zeros((1,) * 9), np.array("x"), np.array([None])],
    *[np.ma.masked, np.datetime64("2000"), nnc.zeros(()), nnc.zeros((2, 2), "int32"), cmd.relu],
    nnc.Graph().input("foreign", (2, 2)),
]
X = nnc.zeros((2, 2))


def graph():
    result = nnc.Graph()
    operands = [result.input("x", ("n", 2)), result.parameter("w", X)]
    result.output("y", result.add(cmd.gemm(), operands))
    return result


CALLS = {
    "tensor": (nnc.tensor, [1.0], "float32", "cpu"),
    "full": (nnc.full, (2,), 1, "int8", "cpu"),
    "order": (lambda order: nnc.empty(2, order=order), "F"),
    "from_numpy": (nnc.from_numpy, np.zeros(2)),
    "from_dlpack": (nnc.from_dlpack, np.zeros(2)),
    "view": (X.view, (2,), 0, (1,)),
    "index": (X.__getitem__, 0),
    "slice": (lambda *parts: X[slice(*parts)], 0, 1, 1),
    "reshape": (X.reshape, 4),
    "permute": (X.permute, (1, 0)),
    "to": (X.to, "cpu"),
    "command": (nnc.command, "relu"),
    "cmd_exec": (nnc.cmd_exec, cmd.relu(), [X], [X]),
    "operands": (lambda x, y: nnc.cmd_exec(cmd.relu(), [x], [y]), X, nnc.zeros((2, 2))),
    "options": (lambda *given: cmd.relu()(X, backend=given[0], stream=given[1]), None, None),
    "input": (lambda *given: graph().input(*given), "z", (2,), "float32"),
    "parameter": (lambda *given: graph().parameter(*given), "z", [1.0]),
    "assign": (lambda *given: graph().assign(*given), "w", X),
    "add": (lambda *given: graph().add(*given), cmd.relu(), ["x"], "z"),
    "add operand": (lambda x: graph().add(cmd.relu(), [x]), "x"),
    "add shape": (lambda shape: graph().add(cmd.set(), [], [{"shape": shape}]), (2,)),
    "output": (lambda *given: graph().output(*given), "z", "x"),
    "symbol view": (lambda *given: graph()["x"].view(*given), (2,), 0, (1,)),
    "symbol index": (lambda key: graph()["x"][key], 0),
    "symbol reshape": (lambda shape: graph()["x"].reshape(shape), -1),
    "compile": (lambda *given: graph().compile(*given), "cpu", ["y"], True),
    "run": (lambda feeds: graph().compile().run(feeds), {"x": X}),
    "feed": (lambda x: graph().compile().run({"x": x}), X),
}


def escapes(attempt, place):
    """The exceptions, other than `nnc.Error`, that hostile values get out of `attempt`."""
    found = []
    for index, value in enumerate(HOSTILE):
        try:
            with contextlib.suppress(nnc.Error):
                attempt(value)
        except Exception as error:
            found.append(f"{place} = HOSTILE[{index}] ({type(value).__name__}): {error!r}")
    return found


@pytest.mark.parametrize("name", CALLS)
def test_arguments(name):
    function, *valid = CALLS[name]
    function(*valid)

    def attempt(position, value):
        function(*valid[:position], value, *valid[position + 1 :])

    found = [
        line
        for position in range(len(valid))
        for line in escapes(functools.partial(attempt, position), f"argument {position}")
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", [name for name in SAMPLES if getattr(cmd, name).parameters])
def test_parameters(name, target):
    trial = small_trials(name)[:3][-1]
    trial.check(trial.run(target))  # Otherwise every attempt could be refused for another reason.

    def attempt(parameter, value):
        trial.replace(command=trial.command.replace(**{parameter: value})).run(target)

    found = [
        line
        for parameter in trial.command.params
        for line in escapes(functools.partial(attempt, parameter), parameter)
    ]
    assert not found, "\n".join(found)


HUGE = 2**31 - 1
# A backend that pads the whole image first may find it too large. Every other must answer.
NONE, REFERENCE, ALL = (), ("reference",), ("reference", "cpu", "cuda")


@pytest.mark.parametrize(
    ("command", "expected", "may_refuse"),
    [
        (cmd.convolution(stride=HUGE), [4], NONE),
        (cmd.convolution(stride=HUGE, padding=HUGE), [0, 0, 0, 0, 4, 0, 0, 0, 0], ALL),
        (cmd.convolution(dilation=HUGE, padding=[[0, HUGE]] * 2), [1] * 4, ALL),
        (cmd.convolution_transpose(stride=HUGE, padding=[[HUGE, 0]] * 2), [1] * 4, REFERENCE),
        (cmd.average_pool(2, stride=HUGE), [1], NONE),
        (cmd.max_pool(HUGE, padding=[[0, HUGE - 1]] * 2), [1], NONE),
        (cmd.average_pool(HUGE, padding=[[0, HUGE - 1]] * 2, count_include_pad=False), [1], NONE),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_huge_windows(command, expected, may_refuse, target):
    ones = np.ones((1, 1, 2, 2), np.float32)
    try:
        y = target.compute(command, *[ones] * (2 if "convolution" in command.name else 1))
    except (nnc.ShapeError, nnc.OutOfMemoryError) as error:
        is_for_size = re.search("too many elements|cannot allocate", str(error))
        if target.backend not in may_refuse or not is_for_size:
            raise
    else:
        assert y.ravel().tolist() == expected

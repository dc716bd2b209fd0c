"""Making commands, and what their refusals say."""

import inspect
import pickle

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.commands.framework import slots
from nnc.commands.framework.registry import registered
from tests.samples import SAMPLES


@pytest.mark.parametrize("name", registered)
def test_declaration_is_public_documented_and_consistent(name):
    declaration = registered[name]
    assert getattr(cmd, name) is declaration
    assert vars(declaration)["__doc__"]
    assert list(inspect.signature(declaration).parameters) == list(declaration.parameters)
    own = [slot.name for slot in slots.parse(f"{declaration.inputs} {declaration.outputs}")]
    mentioned = [declaration.backward_reads or "", declaration.no_gradient, declaration.in_place]
    used = {slot.name for slot in slots.parse(" ".join(mentioned).replace("=", " "))}
    assert used <= {*own, *(f"d{slot}" for slot in own)}


@pytest.mark.parametrize("name", SAMPLES)
def test_equal_commands_are_one_object(name):
    for command in (case.command for case in SAMPLES[name].small):
        assert nnc.command(name, **command.params) is command
        assert nnc.command(name, **command.explicit_params) is command
        assert pickle.loads(pickle.dumps(command)) is command
        if command.backward_reads:
            assert pickle.loads(pickle.dumps(command.backward)) is command.backward
            assert command.backward.params == command.params


def test_parameters_have_one_form():
    conv = cmd.convolution(stride=[2, 1], padding=[1, [0, 2]])
    assert cmd.convolution(np.array([2, 1]), (np.int64(1), (0, 2))) is conv
    assert repr(conv.backward) == "convolution(stride=(2, 1), padding=(1, (0, 2))).backward"
    assert cmd.set(0.0) is not cmd.set(-0.0)


def test_commands_are_immutable():
    with pytest.raises(AttributeError, match="replace"):
        cmd.softmax().axis = 0
    assert cmd.softmax().replace(axis=0) is cmd.softmax(0)
    assert cmd.softmax().axis == -1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnc.command("convolutoin"), "did you mean 'convolution'?"),
        (lambda: cmd.convolution(strides=2), "unknown parameter 'strides'; did you mean 'stride'?"),
        (lambda: cmd.convolution(stride=0), "convolution: stride must be at least 1, found 0"),
        (lambda: cmd.convolution(stride=1.0), "stride must be a whole number, found 1.0"),
        (lambda: cmd.convolution(groups=True), "groups must be a whole number, found True"),
        (lambda: cmd.convolution(dilation=2**31), "dilation must be at most 2147483647"),
        (lambda: cmd.convolution(padding=-1), "padding must be at least 0, found -1"),
        (lambda: cmd.convolution(padding="valid"), "padding must be 'same', found 'valid'"),
        (lambda: cmd.convolution(padding=[[1, 2, 3]]), "[before, after] pair"),
        (lambda: cmd.convolution(layout="NHWC"), "layout must be 'nchw' or 'nhwc'"),
        (lambda: cmd.gemm(transpose_a=1), "transpose_a must be true or false, found 1"),
        (lambda: cmd.batch_norm(momentum=float("nan")), "momentum must be at least 0, found nan"),
        (lambda: cmd.add(alpha="1"), "alpha must be a number, found '1'"),
        (lambda: cmd.clamp(), "clamp: at least one of min and max is required"),
        (lambda: cmd.clamp(1, 0), "min must be at most max, found 1 and 0"),
        (lambda: cmd.leaky_relu(-1).backward, "negative_slope must be at least 0, found -1"),
        (lambda: cmd.max_pool(), "max_pool: parameter 'kernel' is required"),
        (lambda: cmd.argmax(), "argmax: parameter 'axis' is required"),
        (lambda: cmd.argmax([0]), "axis must be a whole number, found [0]"),
        (lambda: cmd.softmax(0, axis=1), "parameter 'axis' is given twice"),
        (lambda: cmd.relu(1), "relu: expected at most 0 parameters, found 1"),
        (lambda: cmd.argmax(0).backward, "argmax has no backward"),
        (lambda: cmd.relu().backward.backward, "relu backward has no backward"),
    ],
)
def test_bad_parameters(make, message):
    with pytest.raises(nnc.ParameterError) as refusal:
        make()
    assert message in str(refusal.value)

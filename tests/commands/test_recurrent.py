"""What the samples cannot show of `cmd.recurrent`."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.builder import Builder
from nnc.backends.cpu.builder import CpuBuilder
from nnc.backends.lowering.primitives import Primitives
from nnc.commands.recurrence import ACTIVATIONS
from nnc.testing import check_gradient
from tests.commands.trial import draw
from tests.samples.recurrence import BOTH, EVERY_SLOT, GRU_SLOTS, one_layer

pytestmark = pytest.mark.one_isa

X, LENGTHS, GRADIENTS = 0, 3, 4
CELLS = [("lstm", EVERY_SLOT), ("gru", GRU_SLOTS), ("rnn", GRU_SLOTS)]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_and_its_derivative(name, target):
    alphas, betas = ([0.3][: len(ACTIVATIONS[name])], [0.7][: len(ACTIVATIONS[name]) - 1])
    options = {"activations": [name], "alphas": alphas, "betas": betas if alphas else []}
    trial = draw(one_layer("rnn", 2, 3, 1, 2, bias=False, **options), "float64")
    trial.check(trial.run(target))
    assert check_gradient(trial.command, trial.inputs, trial.outputs, **target._asdict())


@pytest.mark.parametrize(("cell", "slots"), CELLS)
def test_padding_is_never_read(cell, slots, target):
    trial = draw(one_layer(cell, 4, 3, 2, 3, slots, **BOTH), "float32")
    padding = (np.arange(4)[:, None] >= trial.inputs[LENGTHS])[..., None]
    for clean, positions in ((trial, [X]), (trial.backward(), [0, GRADIENTS + X])):
        spoiled = clean
        for position in positions:
            values = np.where(padding, np.nan, clean.inputs[position])
            spoiled = spoiled.with_input(position, values)
        clean.check(spoiled.run(target))


@pytest.mark.parametrize(("cell", "slots"), CELLS)
def test_saving_the_gates_changes_no_bit(cell, slots, target):
    trial = draw(one_layer(cell, 3, 3, 2, 19, slots, **BOTH), "float32")
    lean = trial.replace(outputs=trial.outputs[:3])
    for found, expected in zip(lean.run(target)[:3], trial.run(target), strict=False):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("cell", "slots"), CELLS)
def test_the_cpu_unrolls_no_standard_cell(cell, slots, monkeypatch):
    monkeypatch.delattr(Builder, "repeat")
    trial = draw(one_layer(cell, 11, 2, 3, 4, slots, **BOTH), "float32")
    for each in (trial, trial.backward()):
        results = [spec and np.empty(spec.shape, spec.dtype.numpy) for spec in each.outputs]
        nnc.cmd_exec(each.command, each.inputs, results, backend="cpu")
        each.check(results)


@pytest.mark.native
@pytest.mark.parametrize(("cell", "slots"), CELLS)
def test_standard_cells_on_a_device_without_the_kernel(cell, slots, target, monkeypatch):
    for name in ("emit_recurrence", "emit_recurrence_gradient"):
        monkeypatch.setattr(CpuBuilder, name, getattr(Primitives, name))
    trial = draw(one_layer(cell, 7, 3, 2, 6, slots, **BOTH), "float32")
    for each in (trial, trial.backward()):
        each.check(each.run(target))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "gru", "peepholes": True}, "peepholes needs cell='lstm'"),
        ({"linear_before_reset": False}, "linear_before_reset needs cell='gru'"),
        ({"activations": ["tanh"]}, "must have 3 names for lstm, found 1"),
        ({"cell": "rnn", "activations": ["elu"], "betas": [1]}, "take 0 betas, found 1"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(nnc.ParameterError, match=message):
        cmd.recurrent(**options)


@pytest.mark.parametrize(("cell", "slots"), CELLS[:2])
def test_large_weights_give_the_same_bits_for_any_threads(cell, slots, set_threads):
    """These exceed a core's cache, so the threads share one direction after the other."""
    trial = draw(one_layer(cell, 3, 2, 5, 450, slots, **BOTH), "float32")
    for each in (trial, trial.backward()):
        outcomes = set()
        for threads in (1, 2, 5):
            set_threads(threads)
            results = [spec and np.empty(spec.shape, spec.dtype.numpy) for spec in each.outputs]
            nnc.cmd_exec(each.command, each.inputs, results, backend="cpu")
            outcomes.add(b"".join(y.tobytes() for y in results if y is not None))
        each.check(results)
        assert len(outcomes) == 1

"""A bad call raises an `nnc.Error` that names the command, and writes nothing."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.core.shapes import Spec
from tests.commands.placement import GuardedTensor
from tests.commands.trial import (
    WRITERS,
    draw_inputs,
    dtypes_of,
    generator,
    poison,
    rounded,
    shape_spec,
    small_trials,
)
from tests.samples import SAMPLES
from tests.samples.movement import BAD_INDICES
from tests.samples.record import EVERY_DTYPE

pytestmark = pytest.mark.one_isa


def assert_refused(target, command, inputs, outputs, pattern=None, kind=nnc.Error, spoil=None):
    """`spoil` may make a bad view of the first output."""
    rng = generator(command)
    placed = [y and GuardedTensor(poison(y), target, "sliced", rng, written=True) for y in outputs]
    views = [each and each.tensor for each in placed]
    if spoil:
        views[first_of(outputs)] = spoil(views[first_of(outputs)])
    with pytest.raises(kind, match=pattern) as refusal:
        target.execute(command, [x if x is None else target.tensor(x) for x in inputs], views)
    assert command.name in str(refusal.value)
    for output in filter(None, placed):
        output.assert_untouched()


def first_of(outputs):
    return next(position for position, spec in enumerate(outputs) if spec)


def typical(operation):
    """The small trial with the most elements in its first output."""
    first = min(first_of(trial.outputs) for trial in small_trials(operation))
    trials = [trial for trial in small_trials(operation) if trial.outputs[first]]
    return max(trials, key=lambda trial: poison(trial.outputs[first]).size)


@pytest.mark.parametrize("name", [name for name in SAMPLES if SAMPLES[name].refused])
def test_sample_refusals(name, target):
    for case, pattern in SAMPLES[name].refused:
        outputs = [shape_spec(shape, "float32") for shape in case.outputs or [(2, 2)]]
        assert_refused(target, case.command, draw_inputs(case, "float32"), outputs, pattern)


@pytest.mark.parametrize("operation", WRITERS)
def test_unwritable_outputs(operation, target):
    trial = typical(operation)
    call = (target, trial.command, trial.inputs, trial.outputs)
    assert_refused(*call, "read-only", nnc.OperandError, nnc.Tensor.read_only)
    if operation != "dimension":  # whose output has no axes
        assert_refused(
            *call, "overlaps itself", nnc.OperandError, lambda y: y.view(y.shape, 0, [0] * y.ndim)
        )


@pytest.mark.parametrize("operation", [op for op in WRITERS if typical(op).inputs])
def test_misfitting_operands(operation, target):
    trial = typical(operation)
    command, inputs, skipped = trial.command, trial.inputs, first_of(trial.outputs)
    first, *others = trial.outputs[skipped:]
    wider = Spec(first.shape, nnc.DType.FLOAT64)
    outputs = [*[None] * skipped, wider, *others]
    if command.name != "datatype_conversion":  # whose outputs may have any dtype
        assert_refused(target, command, inputs, outputs, "float64", nnc.DTypeError)
    required = next(slot.name for slot in command.reads if not slot.optional)
    position = [slot.name for slot in trial.call.input_slots].index(required)
    lacking = trial.with_input(position, None).inputs
    assert_refused(target, command, lacking, trial.outputs, kind=nnc.OperandError)

    surplus = [*trial.outputs, *[None] * 9, first]
    # The outputs of these alone tell how many terms there were.
    if command not in (cmd.ewsum().backward, cmd.comm_reduce().backward):
        assert_refused(target, command, inputs, surplus, kind=nnc.OperandError)
    # A backward may take any shape for a gradient that it sums to or spreads over.
    if not command.is_backward:
        longer = Spec((*first.shape[:-1], sum(first.shape[-1:]) + 1), first.dtype)
        assert_refused(target, command, inputs, [longer, *others], "shape", nnc.ShapeError)


@pytest.mark.parametrize("operation", [op for op in WRITERS if dtypes_of(op) != EVERY_DTYPE])
def test_other_dtypes(operation, target):
    trial = typical(operation)
    for dtype in sorted(set(EVERY_DTYPE) - set(dtypes_of(operation))):
        inputs = [x if x is None else np.zeros(x.shape, dtype) for x in trial.inputs]
        outputs = [y and shape_spec(y.shape, dtype) for y in trial.outputs]
        assert_refused(target, trial.command, inputs, outputs, dtype, nnc.DTypeError)


@pytest.mark.parametrize(("index", "dtype"), BAD_INDICES)
def test_one_bad_index_among_many_in_both_directions(index, dtype, target):
    indices = rounded(np.append(np.zeros(40000, int), index), dtype)
    table, picked = shape_spec((5, 2), "float32"), shape_spec((40001, 2), "float32")
    select = cmd.index_select()
    assert_refused(target, select, [poison(table), indices], [picked], kind=nnc.BoundsError)
    inputs = [poison(picked), None, indices]
    assert_refused(target, select.backward, inputs, [table], kind=nnc.BoundsError)


def test_outputs_that_share_memory(target):
    buffer = target.tensor(np.ones(6, np.float32))
    with pytest.raises(nnc.OperandError, match="must not share memory"):
        target.execute(cmd.set(0), [], [buffer[:4], buffer[3:]])
    assert buffer.tolist() == [1] * 6
    target.execute(cmd.set(2), [], [buffer[::2], buffer[1::2]])
    assert buffer.tolist() == [2] * 6


def test_a_bad_index_is_refused_when_there_is_nothing_to_select(target):
    x, indices = target.tensor(np.zeros((3, 0), "f")), target.tensor([7])
    with pytest.raises(nnc.BoundsError):
        target.execute(nnc.cmd.index_select(), [x, indices])
    assert target.execute(nnc.cmd.index_select(), [x, target.tensor([2])])[0].shape == (1, 0)

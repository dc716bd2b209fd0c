"""An output may share memory with any input: the result is as if inputs were read first."""

import itertools

import numpy as np
import pytest

from tests.commands.trial import OPERATIONS, edge_trials, poison, small_trials, spec_of
from tests.targets import read

READERS = [operation for operation in OPERATIONS if small_trials(operation)[0].inputs]


def pairs(trial):
    """Each output and input that could lie in one buffer."""
    for (output, spec), (source, array) in itertools.product(
        enumerate(trial.outputs), enumerate(trial.inputs)
    ):
        if spec and array is not None and array.dtype == spec.dtype.numpy and array.size:
            yield output, source


def check_shared(trial, target, output, source, shift, backwards=False):
    """Run with an output starting `shift` elements after an input, and perhaps reversed."""
    array, spec = trial.inputs[source], trial.outputs[output]
    start = abs(shift)
    values = np.zeros(2 * start + max(array.size, poison(spec).size), array.dtype)
    values[start : start + array.size] = array.ravel()
    buffer = target.tensor(values)

    inputs = [None if x is None else target.tensor(x) for x in trial.inputs]
    outputs = [y and target.tensor(poison(y)) for y in trial.outputs]
    inputs[source] = buffer.view(array.shape, start)
    outputs[output] = buffer.view(spec.shape, start + shift)
    if backwards:
        outputs[output] = outputs[output][(slice(None, None, -1),) * spec.rank]
    with trial.noting_failures(f"with output {output} over input {source}, {shift=}, {backwards=}"):
        target.execute(trial.command, inputs, outputs)
        trial.check([None if y is None else read(y) for y in outputs])


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.parametrize("operation", READERS)
def test_outputs_over_inputs(operation, target):
    ways = itertools.cycle([(1, False), (-1, False), (0, True), (0, False), (3, True)])
    for trial in small_trials(operation):
        for output, source in pairs(trial):
            check_shared(trial, target, output, source, *next(ways))
            if spec_of(trial.inputs[source]) == trial.outputs[output]:
                check_shared(trial, target, output, source, 0)


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize(
    "operation", [op for op in READERS if small_trials(op)[0].command.forward.in_place]
)
def test_in_place_at_tile_edges(operation, target):
    for trial in edge_trials(operation):
        for output, source in pairs(trial):
            if spec_of(trial.inputs[source]) == trial.outputs[output]:
                check_shared(trial, target, output, source, 0)

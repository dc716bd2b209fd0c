"""Every backward is the derivative of its forward, whichever gradients are asked for."""

import itertools

import numpy as np
import pytest

from nnc.testing import check_gradient
from tests.commands.placement import STYLES, run_on_views
from tests.commands.trial import BACKWARDS, DIFFERENTIABLE, is_float, small_trials
from tests.samples import SAMPLES

pytestmark = pytest.mark.one_isa


@pytest.mark.parametrize("name", [n for n in DIFFERENTIABLE if "float64" in SAMPLES[n].dtypes])
def test_finite_differences(name, target):
    compared = 0
    for case, trial in zip(SAMPLES[name].small, small_trials(name, "float64"), strict=True):
        # Where the value is undefined, as the variance of one number is, so is the derivative.
        if not case.smooth or not all(np.isfinite(y).all() for y in trial.expected if is_float(y)):
            continue
        compared += check_gradient(trial.command, trial.inputs, trial.outputs, **target._asdict())
    assert compared


@pytest.mark.slow
@pytest.mark.parametrize("operation", BACKWARDS)
def test_every_subset_of_gradients(operation, target):
    for trial in small_trials(operation):
        choices = [(spec, None) if spec else (None,) for spec in trial.outputs]
        for outputs in itertools.product(*choices):
            trial.check(run_on_views(trial.replace(outputs=list(outputs)), target, *STYLES))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_needless_inputs_are_ignored(name, target):
    for trial in small_trials(name):
        lean, complete = trial.backward(), trial.backward(complete=True)
        inputs = [
            np.full_like(array, np.nan) if needed is None and is_float(array) else array
            for needed, array in zip(lean.inputs, complete.inputs, strict=True)
        ]
        lean.check(complete.replace(inputs=inputs).run(target))

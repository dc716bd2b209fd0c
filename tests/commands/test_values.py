"""Every command gives the reference's values, on any view and for any number of threads."""

import functools
import itertools

import numpy as np
import pytest

from nnc.backends.base import find_backend
from nnc.commands.framework.parameters import schema_of
from nnc.commands.framework.registry import registered
from nnc.testing import compare_backends
from tests.commands.placement import STYLES, check_on_views
from tests.commands.trial import (
    OPERATIONS,
    draw,
    dtypes_of,
    edge_trials,
    generator,
    is_float,
    small_trials,
)
from tests.samples import SAMPLES
from tests.targets import read

THREAD_COUNTS = (1, 2, 3, 7)
LARGE = [
    pytest.param(case, operation != name, id=f"{operation}-{index}")
    for name in SAMPLES
    for index, case in enumerate(SAMPLES[name].large)
    for operation in (name, f"{name}.backward")
    if operation in OPERATIONS
]
WITHOUT_INPUTS = {"arange", "noop", "random_normal", "random_uniform", "set"}
WITHOUT_AXES = WITHOUT_INPUTS | {"dimension"}
WITHOUT_FLOAT_INPUTS = WITHOUT_AXES | {
    *["logical_and", "logical_not", "logical_or", "logical_xor"],
    *["convolution_integer", "gemm_integer"],
    *["compression_lssc.backward", "trunc_div"],
    *["bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"],
}


def some(items):
    """A test that loops over nothing would pass, so it fails here instead."""
    items = list(items)
    assert items, "there is nothing to check"
    return items


def test_samples_draw_the_same_inputs_in_every_process():
    cases = [case for record in SAMPLES.values() for case in (*record.small, *record.edges)]
    assert [case for case in cases if " at 0x" in repr(case)] == []


def test_every_command_has_samples():
    assert set(SAMPLES) == set(registered)
    for name, record in SAMPLES.items():
        assert {case.command.name for case in record.small} == {name}
        assert {case.command.name for case in record.edges} == {name}


@pytest.mark.parametrize("name", [name for name in SAMPLES if registered[name].parameters])
def test_samples_vary_every_parameter_and_make_every_choice(name):
    for key, parameter in registered[name].parameters.items():
        values = {case.command.params[key] for case in SAMPLES[name].small}
        schema = schema_of(parameter.convert)
        choices = {c for part in schema.get("anyOf", [schema]) for c in part.get("enum", [])}
        listed = {entry for value in values if isinstance(value, tuple) for entry in value}
        assert choices <= values | listed, key
        assert len(values) > 1 or key == "root", key  # other roots need tests/distributed


def test_every_command_is_implemented(target):
    backend = find_backend(target.backend, target.device)
    for name, declaration in registered.items():
        assert backend.supports(declaration), name
        assert backend.supports(declaration, True) == bool(declaration.backward_reads), name


@pytest.mark.one_isa
@pytest.mark.parametrize("operation", OPERATIONS)
def test_views(operation, target):
    for trial in some(small_trials(operation)):
        call = (trial.command, trial.inputs, trial.outputs)
        compare_backends(*call, **target._asdict(), magnitude=trial.magnitude)


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.parametrize("operation", [op for op in OPERATIONS if op not in WITHOUT_AXES])
def test_zero_strides(operation, target):
    trials = list(map(with_repeating_gradient, small_trials(operation, repeating=True)))
    assert any(x is not None and x.size and 0 in x.strides for t in trials for x in t.inputs)
    for trial in trials:
        check_on_views(trial, target, *STYLES)


def with_repeating_gradient(trial):
    """Many a backward reads no input of its forward, so the gradient must have the stride 0."""
    if not trial.command.is_backward:
        return trial
    position, gradient = next((i, x) for i, x in enumerate(trial.inputs) if x is not None)
    first = gradient[:1] if gradient.ndim else gradient
    return trial.with_input(position, np.broadcast_to(first, gradient.shape))


@pytest.mark.one_isa
@pytest.mark.parametrize(
    ("operation", "dtype"),
    [(op, dtype) for op in OPERATIONS for dtype in dtypes_of(op) if dtype != "float32"],
)
def test_dtypes(operation, dtype, target):
    for trial in some(small_trials(operation, dtype)):
        check_on_views(trial.on(target), target, *STYLES)


@pytest.mark.one_isa
@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in WITHOUT_INPUTS])
def test_allocated_outputs(name, target):
    for trial in some(trial for trial in small_trials(name) if trial.inputs):
        inputs = [None if array is None else target.tensor(array) for array in trial.inputs]
        outputs = some(target.execute(trial.command, inputs))
        assert all(y.is_contiguous and y.device == target.device for y in outputs)
        trial.check([*map(read, outputs), *[None] * (len(trial.outputs) - len(outputs))])


def can_hold_nan(trial):
    return any(map(is_float, trial.inputs)) and all(x is None or x.size for x in trial.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("operation", [op for op in OPERATIONS if op not in WITHOUT_FLOAT_INPUTS])
def test_nan_reaches_exactly_what_depends_on_it(operation, target):
    for trial in some(filter(can_hold_nan, small_trials(operation))):
        first = next(i for i, array in enumerate(trial.inputs) if is_float(array))
        spoiled = trial.inputs[first].copy()
        spoiled.flat[generator(trial.title).integers(spoiled.size)] = np.nan
        check_on_views(trial.with_input(first, spoiled), target, *STYLES)


def test_only_what_lacks_such_inputs_is_left_out():
    for operation in WITHOUT_FLOAT_INPUTS:
        inputs = [array for trial in some(small_trials(operation)) for array in trial.inputs]
        assert not any(map(is_float, inputs)), operation
        assert bool(inputs) != (operation in WITHOUT_INPUTS), operation


@pytest.mark.native
@pytest.mark.parametrize("operation", OPERATIONS)
def test_tile_edges(operation, target, set_threads):
    for trial in some(edge_trials(operation)):
        check_on_views(trial, target, *STYLES[1:])
    check_for_all_thread_counts(edge_trials(operation), target, set_threads)


@functools.lru_cache(maxsize=1)
def edges_in_turn(operation):
    """Each edge case in one dtype: mostly float64, whose tiles differ, and the others in turn."""
    name, _, backward = operation.partition(".")
    others = [dtype for dtype in dtypes_of(operation) if dtype not in ("float32", "float64")]
    turns = itertools.cycle(dtype for other in others for dtype in ("float64", "float64", other))
    return [
        draw(case, "float64" if case.floats_only else dtype, bool(backward))
        for case, dtype in zip(SAMPLES[name].edges, turns, strict=False)
    ]


@pytest.mark.native
@pytest.mark.parametrize("operation", OPERATIONS)
def test_tile_edges_of_other_dtypes(operation, target):
    for trial in some(edges_in_turn(operation)):
        check_on_views(trial.on(target), target, "dense", *STYLES)


large_trial = functools.lru_cache(maxsize=1)(draw)


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize(("case", "backward"), LARGE)
def test_large_operands(case, backward, target, set_threads):
    check_for_all_thread_counts([large_trial(case, "float32", backward)], target, set_threads)


def check_for_all_thread_counts(trials, target, set_threads):
    """The outputs are right with one thread, and have the same bits with more."""
    first_bits = {}
    for count, trial in itertools.product(THREAD_COUNTS, trials):
        set_threads(count)
        results = trial.run(target)
        if count == 1:
            trial.check(results)
        bits = [result.tobytes() for result in results if result is not None]
        same = first_bits.setdefault(trial, bits) == bits
        assert same, f"{trial.title}: other bits with {count} threads than with one"

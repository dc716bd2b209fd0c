"""Every command's samples pass the checker, and agree in ONNX Runtime and when imported again."""

import numpy as np
import pytest

import nnc
from nnc.commands.framework.base import is_built_in
from nnc.commands.framework.registry import registered
from nnc.formats.onnx.export import commands  # noqa: F401
from nnc.formats.onnx.export.converter import CONVERTERS
from tests.commands.trial import small_trials
from tests.onnx.exporting.runtimes import exported, run
from tests.samples import SAMPLES

pytestmark = pytest.mark.one_isa

NO_FORM = {
    *("adam", "adamw", "lamb", "rmsprop", "sgd"),
    *("comm_allreduce", "comm_broadcast", "comm_reduce"),
    "compression_lssc",
    "noop",  # no output depends on it
}
EXPORTABLE = sorted(SAMPLES.keys() - NO_FORM)
# ONNX Runtime computes these in float32 alone.
ONLY_FLOAT32 = set(
    """acos acosh asin asinh atan atan2 atanh average_pool convolution convolution_transpose cosh
    det erf gelu grid_sample roi_align roi_pool sinh tan""".split()  # noqa: SIM905
)
# A few roundings of the largest result or term. A runtime's tanh and erf have absolute errors.
TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2e-5, "float64": 1e-12}


def test_each_command_is_exportable_or_listed():
    built_in = {name for name, declaration in registered.items() if is_built_in(declaration)}
    assert {name for name in built_in if registered[name] not in CONVERTERS} == NO_FORM


def add_node(graph, trial, prefix):
    """Returns the feed and the outputs. NumPy cannot pass bfloat16, so the graph converts that."""
    feed, operands = {}, []
    for position, array in enumerate(trial.inputs):
        name, symbol = f"{prefix}in{position}", None
        if array is not None:
            feed[name] = array.astype("float32") if array.dtype == "bfloat16" else array
            symbol = graph.input(name, array.shape, feed[name].dtype)
            if array.dtype == "bfloat16":
                symbol = graph.add(nnc.cmd.datatype_conversion("bfloat16"), [symbol])
        operands.append(symbol)
    out = [
        spec and {"name": f"{prefix}y{position}", "shape": spec.shape, "dtype": spec.dtype}
        for position, spec in enumerate(trial.outputs)
    ]
    graph.add(trial.command, operands, out)
    outputs = {}
    for position, entry in enumerate(out):
        if entry:
            y = graph[entry["name"]]
            if y.dtype == "bfloat16":
                y = graph.add(nnc.cmd.datatype_conversion("float32"), [y])
            graph.output(f"{prefix}out{position}", y)
            outputs[f"{prefix}out{position}"] = position
    return feed, outputs


def compare(trial, position, found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    dtype = trial.outputs[position].dtype
    if not dtype.is_float:
        np.testing.assert_array_equal(found, expected)
        return
    tolerance = TOLERANCES[dtype]
    if trial.command.name in ONLY_FLOAT32:
        tolerance = max(tolerance, TOLERANCES["float32"])
    sizes = np.abs(np.append(expected, trial.magnitude(position)).astype(float))
    largest = sizes[np.isfinite(sizes)].max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest)


def is_refused(trial):
    """GridSample has up to three spatial axes, and cubic interpolation on up to two."""
    command = trial.command
    return command.name == "grid_sample" and trial.inputs[0].ndim > 5 - (command.mode == "cubic")


def trials_of(name):
    """All samples in the command's main dtype, and two in each of the others."""
    dtypes = SAMPLES[name].dtypes
    main = "float32" if "float32" in dtypes else dtypes[0]
    trials = list(small_trials(name, main))
    for index, dtype in enumerate(each for each in dtypes if each != main):
        others = small_trials(name, dtype)
        trials += others[index % len(others) :: len(others) // 2 + 1]
    for index, trial in enumerate(trials):
        if name == "recurrent":  # only the backward reads the last output
            yield trial.replace(outputs=[*trial.outputs[:3], None])
        elif name == "dimension":
            yield trial.replace(command=nnc.cmd.dimension(f"n{index}"))
        else:
            yield trial


@pytest.mark.parametrize("name", EXPORTABLE)
def test_samples(name, tmp_path):
    graph, feed, checks = nnc.Graph(), {}, []
    for index, trial in enumerate(trials_of(name)):
        if is_refused(trial):
            add_node(alone := nnc.Graph(), trial, "")
            with pytest.raises(nnc.Error, match=f"no ONNX form:\n  {name}: "):
                alone.save(tmp_path / "refused.onnx")
            continue
        inputs, outputs = add_node(graph, trial, f"{index}.")
        feed |= inputs
        checks += [(trial, *each) for each in outputs.items()]
    session = exported(graph, tmp_path / "model.onnx")
    expected = graph.compile(backend="reference", optimize=False).run(feed)
    again = nnc.load(tmp_path / "model.onnx").compile(backend="reference", optimize=False)
    for runtime, found in (("ONNX Runtime", run(session, feed)), ("nnc", again.run(feed))):
        for trial, output, position in checks:
            with trial.noting_failures(f"in {runtime}"):
                y, wanted = np.asarray(found[output]), expected[output].numpy()
                if trial.command.in_mode(False).is_random:  # test_graphs.py looks at the numbers
                    assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
                else:
                    compare(trial, position, y, wanted)

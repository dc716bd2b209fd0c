"""A model gives the same values and gradients whether or not fusion patterns are applied."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.formats.onnx import patterns
from tests.onnx import mutants

# Each way to draw a model, and how many are drawn.
PATTERNS = {
    mutants.gelu: 60,
    mutants.swish: 30,
    mutants.norm: 120,
    mutants.softmax: 60,
    mutants.product: 50,
    mutants.attention: 300,
    mutants.grouped_heads: 30,
    mutants.rotary: 150,
    mutants.widened: 40,
}


def outcome(graph, model, target):
    """The outputs, and the gradients of a weighted sum of the first, each by name."""
    values = {k: v.to("cpu").numpy() for k, v in target.compile(graph).run(model.feed).items()}
    name, y = next(iter(values.items()))
    weights = np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype)
    loss = graph.add(cmd.mul(), [name, graph.constant("weights", weights)])
    wrt = [name for name, x in (model.feed | model.weights).items() if x.dtype != bool]
    wrt = [name for name in wrt if name in graph]
    symbols = graph.backward(loss, wrt)
    found = target.compile(graph, outputs=symbols).run(model.feed)
    return values, {k: found[d.name].to("cpu").numpy() for k, d in zip(wrt, symbols, strict=True)}


def assert_close(found, expected, name):
    tolerance = {"float16": 1e-2, "float32": 2e-4, "float64": 1e-11}[expected.dtype.name]
    size = np.max(abs(expected), initial=1, where=np.isfinite(expected))
    np.testing.assert_allclose(found, expected, 0, tolerance * size, err_msg=name, strict=True)


def compare(graph, decomposed, model, target):
    values, gradients = outcome(graph, model, target)
    expected_values, expected_gradients = outcome(decomposed, model, target)
    assert (values.keys(), gradients.keys()) == (expected_values.keys(), expected_gradients.keys())
    for name, expected in expected_values.items():
        assert_close(values[name], expected, name)
    for name, expected in expected_gradients.items():
        # The pieces' gradients can multiply 0 by infinity where one command has no need to.
        is_finite = np.isfinite(expected)
        assert_close(gradients[name][is_finite], expected[is_finite], f"the gradient of {name}")


def operations(graph):
    return [(node.operation.name, len(list(filter(None, node.inputs)))) for node in graph.nodes]


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.parametrize("draw", PATTERNS, ids=lambda draw: draw.__name__)
def test_recognition_changes_nothing(draw, target, tmp_path, monkeypatch):
    count, recognised = PATTERNS[draw], 0
    for seed in range(count):
        model = mutants.Model(np.random.default_rng(seed))
        path = model.save(tmp_path, draw(model))
        with monkeypatch.context() as patch:
            patch.setattr(patterns, "_PATTERNS", ())
            decomposed = nnc.load(path)
        graph = nnc.load(path)
        if operations(graph) == operations(decomposed):
            continue
        recognised += 1
        try:
            compare(graph, decomposed, model, target)
        except Exception as error:
            error.add_note(f"with seed {seed}:\n{model}")
            raise
    # Both kinds of change must be common, or the comparisons say little.
    assert count / 5 <= recognised < count

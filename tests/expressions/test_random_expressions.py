"""Random expressions give NumPy's values: eagerly, on views, and as compiled graphs."""

import functools

import numpy as np
import pytest

import nnc
from nnc.testing.sample_call import read
from tests.expressions.random_expressions import as_view, generate, random_index

pytestmark = pytest.mark.one_isa


def check(found, expression):
    expected = np.asarray(expression.evaluate(np.asarray))
    np.testing.assert_allclose(
        read(found), expected, rtol=2e-5, atol=2e-5, strict=True, err_msg=str(expression)
    )


@pytest.mark.native
@pytest.mark.parametrize("seed", range(60))
def test_on_tensors_and_their_views(target, seed):
    expression = generate(seed, dtype=("float32", "float64")[seed % 2])
    check(expression.evaluate(target.tensor), expression)
    views = functools.partial(as_view, device=target.device, seed=seed)
    check(expression.evaluate(views), expression)


@pytest.mark.parametrize("seed", range(60, 100))
def test_in_a_compiled_graph(target, seed):
    expression, graph = generate(seed), nnc.Graph()
    # Masks stay tensors, since their values decide the result's shape.
    arrays = (expression.inputs | expression.indices).items()
    feed = {name: as_view(x, target.device, seed) for name, x in arrays if x.dtype != bool}
    symbols = {name: graph.input(name, x.shape, x.dtype) for name, x in feed.items()}
    graph.output("y", expression.evaluate(nnc.tensor, symbols))
    check(target.compile(graph).run(feed)["y"], expression)


@pytest.mark.native
@pytest.mark.parametrize("seed", range(60))
def test_reading_and_assigning_by_any_index(target, seed):
    random = np.random.default_rng(seed)
    array = random.integers(100, size=random.integers(1, 5, seed % 4 + 1)).astype("int32")
    x, key = as_view(array, target.device, seed), random_index(seed, array.shape)
    np.testing.assert_array_equal(read(x[key]), array[key], strict=True)
    value = random.integers(100, size=array[key].shape[seed % 3 :])
    x[key] = array[key] = value
    np.testing.assert_array_equal(read(x), array, err_msg=str(key))

"""Each function gives NumPy's values: on tensors, on views, and on symbols with named sizes."""

import math

import numpy as np
import pytest

import nnc
from nnc.expressions import functions
from tests.targets import REFERENCE


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def ranked(x, axis=-1, descending=False):
    return np.argsort(-x.astype("f8") if descending else x, axis, kind="stable")


def top_k(x, k):
    order = ranked(x, descending=True)[..., :k]
    return np.take_along_axis(x, order, -1), order


class Peer:
    """NumPy, with the functions and arguments that it lacks."""

    logcumsumexp = staticmethod(lambda x, axis: np.log(np.exp(x).cumsum(axis)))
    detach = staticmethod(np.array)
    erf = staticmethod(np.vectorize(math.erf, otypes="d"))
    sigmoid = staticmethod(lambda x: 1 / (1 + np.exp(-1.0 * x)))
    logsumexp = staticmethod(logsumexp)
    softmax = staticmethod(lambda x, axis=-1: np.exp(x - logsumexp(x, axis, True)))
    log_softmax = staticmethod(lambda x, axis=-1: x - logsumexp(x, axis, True))
    flatten = staticmethod(lambda x, n=0: np.reshape(x, (*x.shape[:n], math.prod(x.shape[n:]))))
    one_hot = staticmethod(lambda x, depth: np.eye(depth)[x])
    argsort = staticmethod(ranked)
    top_k = staticmethod(top_k)
    empty = staticmethod(np.zeros)
    dimension = staticmethod(int)
    nms = staticmethod(lambda empty_boxes, scores: ranked(scores, descending=True))

    def __getattr__(self, name):
        return getattr(np, name)


UNARY = """
    abs absolute negative positive sign square sqrt exp log sin cos tan atan arctan tanh erf sigmoid
    isnan isinf isfinite floor ceil trunc round logical_not detach ravel flatten flip transpose
    zeros_like ones_like sum prod mean var std logsumexp any all count_nonzero cumsum log2 log10
    log1p expm1 asin acos sinh cosh asinh acosh atanh arcsin arccos arcsinh arccosh arctanh cumprod
""".split()  # noqa: SIM905
BINARY = """
    add subtract multiply divide floor_divide remainder mod fmod maximum minimum equal not_equal
    less less_equal greater greater_equal logical_and logical_or logical_xor outer atan2
    arctan2
""".split()  # noqa: SIM905

BITWISE = """
    bitwise_and bitwise_or bitwise_xor left_shift right_shift bitwise_left_shift bitwise_right_shift
""".split()  # noqa: SIM905

# These take any shape. `x` and `y` have one shape, and `m` is the module.
ANY_SHAPE = [
    *(f"m.{name}(x)" for name in UNARY),
    *(f"m.{name}(x, y)" for name in BINARY),
    "m.reciprocal(x * 1.0), m.pow(abs(x), 2), m.power(2.0, x), m.maximum(x, 0), m.subtract(1, x)",
    *(f"m.{name}(x.astype('int16'), abs(y).astype('uint8'))" for name in BITWISE),
    "m.bitwise_invert(x.astype('int8')), m.bitwise_not(x > 0), m.invert(abs(x).astype('uint32'))",
    "m.where(x > 0, x, y), m.where(x, 1, y), m.where(x > y, 1.5, 0)",
    "m.clip(x, -1, 2), x.clip(max=0.5), m.clip(x, y, 1), m.clip(x, 2, 1), m.clip(x, -1e9, 1e9)",
    "m.full_like(x, 3), m.zeros_like(x, 'int32'), m.empty_like(x) * 0 > 1, m.astype(x, 'float64')",
    "m.zeros(x.shape), m.ones(x.shape, 'int8'), m.full(x.shape, 2.5)",
    "m.empty((*x.shape, 0))",
    "m.stack([x, y]), m.stack([x, y, x], -1), m.concat([x, y], None), m.expand_dims(x, (0, -1))",
    "m.tile(x, 2), m.repeat(x, 2), m.roll(x, 5), m.broadcast_to(x, (2, *x.shape))",
    "m.sort(x, None), m.argsort(x, None), m.linalg.norm(x), m.linalg.vector_norm(x, ord=3)",
    "x.sum(()), x.sum(keepdims=True), x.flatten(), x.transpose(), x.any(keepdims=True)",
]
# These take [a, 3, 4], where `a` is named for symbols.
RANK_3 = [
    "x.sum(0), x.sum((0, -1), keepdims=True), x.sum(1, 'float64'), x.prod(-1), x.mean((1, 2))",
    "x.max(1), m.min(x, (1, 2), keepdims=True), m.max(x, -1), x.argmax(1)",
    "m.argmin(x, -1, keepdims=True)",
    "x.var(1), x.std(-1, ddof=1), m.var(x, 2, correction=1), x.any(0), x.all((0, 1))",
    "x.cumsum(1), m.cumulative_sum(x, axis=0, include_initial=True), m.count_nonzero(x, 1)",
    "x.cumprod(0), m.cumulative_prod(x, axis=1, include_initial=True), m.logcumsumexp(x, 2)",
    "m.linalg.det(x[:, :2, :2])",
    "m.softmax(x), m.log_softmax(x, 1), m.logsumexp(x, 1, keepdims=True), m.round(x * 7, -1)",
    "m.reshape(x, (x.shape[0], 12)), m.reshape(x.T, (12, x.shape[0])), m.flatten(x, 1)",
    "*m.nonzero(x > 0), m.flatnonzero(x < 0), m.argwhere(x > 1), m.compress(x[:, 0, 0] > 0, x, 0)",
    "m.unique(x > 0), m.sort(m.unique_values(x > 0)), m.unique_counts(x > 0).counts",
    "m.unique_inverse(x > 0).inverse_indices, m.unique_all(x > 0).indices",
    "m.arange(m.dimension((x > 0).sum())), m.nms(m.zeros_like(x[:, 0]), m.ones_like(x[:, 0, 0]))",
    "m.permute_dims(x, (1, 2, 0)), x.transpose(2, 0, 1), x.swapaxes(0, -1), m.matrix_transpose(x)",
    "m.moveaxis(x, 0, -1), m.moveaxis(x, (0, 1), (2, 0)), m.swapaxes(x, 1, 1)",
    "m.squeeze(x[:, :1]), x[:, None, :, :1].squeeze(1), m.concatenate([x, y], 1), m.concat([x, y])",
    "*m.split(x, 2, -1), *m.split(x, [1, -1], 1), *m.split(m.concat([x, y]), 2)",
    "*m.unstack(x, axis=1), m.roll(x, 4, (1, 2))",
    "m.flip(x, 0), m.flip(x, (1, 2)), m.roll(x, 1, 0), m.roll(x, (-5, 2), (0, 2))",
    "m.tile(x, (2, 1, 1, 2)), x.repeat(2, 0), m.repeat(x, [2, 0, 1], 1), m.tril(x), m.triu(x, 1)",
    "m.pad(x, 1), m.pad(x, (1, 2), constant_values=3)",
    "m.pad(x, [(0, 0), (2, 1), (0, 3)], 'reflect')",
    "m.pad(x, [(0, 0), (2, 1), (0, 3)], 'edge'), m.pad(x, [(0, 0), (2, 1), (0, 3)], 'wrap')",
    "m.take(x, [[2, 0], [-1, 2]], 1), x.take([], 2), m.take_along_axis(x, y.argsort(1), 1)",
    "m.take_along_axis(x, np.array([[[1, 3]]]), -1), m.one_hot(x.argmax(-1), 4), *m.top_k(x, 2)",
    "m.sort(x), m.sort(x, 0), m.argsort(x, 1), m.argsort(x, descending=True)",
    "m.matmul(x, y.mT), x @ y.mT, m.dot(x, y.mT), x.dot(y.sum((0, 1), y.dtype)), m.dot(2, x)",
    "m.vecdot(x, y), m.vecdot(x, y[:, :1], axis=-1), m.tensordot(x, y.T, 1), m.tensordot(x, y, 0)",
    "m.tensordot(x, y, ([2, 0], [2, 0])), m.einsum('bij,bkj->bik', x, y), m.einsum('...ij', x)",
    "m.einsum('bii->b', x[..., :3]), m.einsum('aij,bij,bik->ka', x, y, x), m.einsum('aij->', x)",
    "m.linalg.norm(x, axis=1), m.linalg.norm(x, 1, -1), m.linalg.norm(x, np.inf, (1, 2), True)",
    "m.linalg.norm(x, -1, (2, 1)), m.linalg.norm(x, 'fro', (1, 2)), m.linalg.norm(x, 0, 1)",
    "m.arange(x.shape[0]), m.arange(2, x.shape[0] * 3, 2), m.arange(x.shape[0], -1, -3)",
    "m.eye(x.shape[0]), m.eye(3, x.shape[0], -1), m.tril(m.ones((5, 5)), x.shape[0])",
    "m.linspace(-1, 2, x.shape[0]), m.linspace(0, 1, x.shape[0], False), m.full((2,), x.shape[0])",
]
NEEDS_ELEMENTS = [
    "x.max(), x.min(keepdims=True), x.argmax(), m.argmax(x, keepdims=True), x.argmin()",
    "m.take(x, [0, -1]), m.round(x / 8, 1)",
]
CASES = [
    *((text, shape) for text in ANY_SHAPE for shape in [(2, 3), (), (0, 2)]),
    *((text, shape) for text in RANK_3 for shape in [(2, 3, 4), (0, 3, 4)]),
    *((text, shape) for text in NEEDS_ELEMENTS for shape in [(2, 3), ()]),
]


def evaluate(text, m, x, y):
    return eval(f"[{text}]", {"m": m, "x": x, "y": y, "np": np})


def operands(shape, dtype):
    """Returns values with ties and zeros that every dtype holds. `y` has no zeros."""
    rng = np.random.default_rng(len(shape))
    x, y = rng.integers(-3, 4, shape), rng.choice([-2, -1, 1, 3], shape)
    return [np.asarray(each / 2 if "float" in dtype else each, dtype) for each in (x, y)]


def as_view(array, device):
    """Returns a tensor with reversed axes and gaps in memory."""
    return nnc.tensor(np.stack([array.T, array.T], -1), device=device)[..., 0].T


def on_symbols(text, arrays, target):
    g = nnc.Graph()
    shape = ("n", *arrays[0].shape[1:])[: arrays[0].ndim]
    results = evaluate(text, nnc, *(g.input(name, shape, arrays[0].dtype) for name in "xy"))
    symbols = [y if isinstance(y, nnc.Symbol) else g.capture(y) for y in results]
    for index, symbol in enumerate(symbols):
        g.output(f"out{index}", symbol)
    return list(target.compile(g).run(dict(zip("xy", arrays, strict=True))).values())


def check(text, found, arrays):
    exact = [x.astype("f8") if x.dtype.kind == "f" else x for x in arrays]
    with np.errstate(all="ignore"):
        expected = evaluate(text, Peer(), *exact)
    for index, (tensor, array) in enumerate(zip(found, map(np.asarray, expected), strict=True)):
        values, where = tensor.to("cpu").numpy(), f"result {index}"
        assert values.shape == array.shape, where
        if "x.shape[0])" not in text:  # `full` gives float32 for any value
            assert values.dtype.kind == array.dtype.kind, where
        tolerance = 8 * np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
        np.testing.assert_allclose(values, array, tolerance, tolerance, err_msg=where)


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(("text", "shape"), CASES)
def test_values_on_views_and_symbols(text, shape, target):
    arrays = operands(shape, "float32")
    if target is not REFERENCE:  # functions on tensors use their device's own backend
        check(text, evaluate(text, nnc, *(as_view(x, target.device) for x in arrays)), arrays)
    check(text, on_symbols(text, arrays, target), arrays)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
@pytest.mark.parametrize(
    ("text", "shape"), [case for case in CASES if 0 not in case[1] and case[1]]
)
def test_values_in_other_dtypes(text, shape, dtype):
    arrays = operands(shape, dtype)
    check(text, evaluate(text, nnc, *map(nnc.tensor, arrays)), arrays)


def test_the_table_has_every_function():
    text = " ".join(text for text, _ in CASES)
    assert [name for name in functions.__all__ if f".{name}(" not in text] == []
    assert all(getattr(nnc, name) is getattr(functions, name) for name in functions.__all__)


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("x.sum(), x.prod(), x.cumsum(), x.argmax()", "int8", "int64"),
        ("x.sum(), m.count_nonzero(x), m.arange(3)", "bool", "int64"),
        ("x.mean(), x.std(), m.exp(x), m.softmax(x), m.clip(x, 0.5)", "int64", "float32"),
        (
            "m.ones(2), m.arange(3.0), m.eye(2), m.linspace(0, 1), m.one_hot(x, 2)",
            "int8",
            "float32",
        ),
        ("m.floor(x), x.max(), m.sort(x), m.clip(x, -300, 300), x @ x.T", "uint8", "uint8"),
        ("x.mean(), m.exp(x), m.ones_like(x), m.pad(x, 1), x.round(2)", "bfloat16", "bfloat16"),
        ("x.max(), m.sort(x), m.tril(x), m.dot(x, x.T), m.einsum('ij->', x)", "bool", "bool"),
    ],
)
def test_dtypes(text, dtype, expected):
    x = nnc.ones((2, 3), dtype)
    assert {y.dtype for y in evaluate(text, nnc, x, x)} == {expected}


@pytest.mark.parametrize(
    "text",
    [
        *("x.sum(2)", "x.mean((0, 0))", "x.max(0.5)", "x.argmax((0, 1))", "x.cumsum(-3)"),
        *("x.var(ddof=1, correction=1)", "x[:0].max()", "m.softmax(x, 2)", "m.exp('a')"),
        *("m.add(x, None)", "m.reshape(x, (4,))", "m.squeeze(x, 0)", "m.expand_dims(x, 3)"),
        *("x.transpose(0)", "x[None].transpose(0, 1)", "x.swapaxes(0, 2)", "x.flatten(1, 0)"),
        *("m.moveaxis(x, (0, 1), 0)", "m.broadcast_to(x, (3,))", "m.concat([])", "m.concat(x, y)"),
        *("m.stack([x, x.T])", "m.split(x, 2, 1)", "m.split(x, 0)", "m.roll(x, (1, 2, 3), (0, 1))"),
        *("m.tile(x, -1)", "x.repeat([1, 2], 1)", "x.repeat(-1)", "m.pad(x, (1, 2, 3))"),
        *(
            "m.pad(x, 1, 'mean')",
            "m.pad(x, -1)",
            "m.tril(x[0])",
            "m.take(x, [0.5])",
            "m.sort(x, 2)",
        ),
        *("m.take_along_axis(x, [0], 0)", "m.top_k(x, 4)", "m.dot(x, x)", "m.tensordot(x, y, 1)"),
        *("m.einsum('ij,jk', x, y)", "m.einsum('i', x)", "m.einsum(x, y)", "m.einsum('')"),
        *("m.linalg.norm(x, 2)", "m.arange(0, 1, 0)", "m.arange(300, dtype='int8')", "m.eye(-1)"),
        *(
            "m.arange('a')",
            "m.arange(1e30)",
            "m.linspace(0, 1, 2.5)",
            "x.round(0.5)",
            "x.sum(dim=0)",
        ),
    ],
)
def test_bad_arguments_are_refused(text):
    for x in (nnc.ones((2, 3)), nnc.Graph().input("x", (2, 3))):
        with pytest.raises(nnc.Error):
            evaluate(text, nnc, x, x)


DOMAINS = {
    **dict.fromkeys(["m.asin(x)", "m.acos(x)", "m.atanh(x)"], (-0.9, 0.9)),
    "m.acosh(x)": (1.1, 3),
}


@pytest.mark.parametrize(
    "text", [*ANY_SHAPE[: len(UNARY)], *ANY_SHAPE[len(UNARY) + len(BINARY) :], *RANK_3[:-3]]
)
def test_gradients_agree_with_differences(text):
    rng, g = np.random.default_rng(0), nnc.Graph()
    domain = DOMAINS.get(text.replace("m.arc", "m.a"), (0.1, 1.4))
    feed = {name: rng.uniform(*domain, (2, 3, 4)) for name in ("x", "y")}
    x, y = (g.input(name, ("n", 3, 4), "float64") for name in feed)

    def total(x, y):
        results = evaluate(text, nnc, x, y)
        return sum((nnc.sin(each).sum() for each in results if each.dtype.is_float), x.sum() * 0)

    g.output("loss", loss := total(x, y))
    for name, gradient in zip(feed, g.backward(loss, [x, y]), strict=True):
        g.output(f"d{name}", gradient)
    plan, step = g.compile(), {name: rng.normal(0, 1e-6, (2, 3, 4)) for name in feed}
    above, below = (
        plan.run({name: feed[name] + sign * step[name] for name in feed})["loss"].item()
        for sign in (1, -1)
    )
    found = sum(np.vdot(plan.run(feed)[f"d{name}"].numpy(), step[name]) for name in feed)
    _, eager = nnc.value_and_grad(total)(*map(nnc.tensor, feed.values()))
    np.testing.assert_allclose(eager.numpy(), plan.run(feed)["dx"].numpy(), 1e-9, 1e-9)
    expected = 0 if "detach" in text else (above - below) / 2
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-11)


@pytest.mark.parametrize("name", ["log1p", "expm1", "log2", "log10"])
def test_composed_functions_keep_their_relative_accuracy(name):
    sizes = 10.0 ** np.arange(-30, 30, 0.25)
    x = np.float32([*sizes, *-sizes, 0, -1, 8, np.inf, -np.inf, np.nan])
    expected = getattr(np, name)(x.astype("f8")).astype("f4")
    np.testing.assert_allclose(getattr(nnc, name)(x).numpy(), expected, rtol=4e-7)


def test_sorting_puts_nan_last_and_tells_large_integers_apart():
    assert nnc.argsort([np.nan, 1, -np.inf, 1]).tolist() == [2, 1, 3, 0]
    assert nnc.argsort([2**62 + 1, 2**62, 5]).tolist() == [2, 1, 0]


def test_numpy_still_gives_its_own_results():
    x = nnc.tensor([[1, 2], [4, 3]], "int8")
    for name in ("sum", "mean", "max", "std", "any", "argmax", "cumsum", "round", "squeeze"):
        found, expected = getattr(np, name)(x), getattr(np, name)(x.numpy())
        assert (type(found), found.dtype) == (type(expected), expected.dtype)
        assert np.array_equal(found, expected)


def test_a_named_size_joins_the_graph_that_it_was_read_from():
    x, y = (nnc.Graph().input("x", ("n", 3)) for _ in range(2))
    for symbol in (x, y, x):
        assert nnc.arange(symbol.shape[0]).graph is symbol.graph
        assert nnc.ones((symbol.shape[0] + 1, 2)).graph is symbol.graph
    orphan = nnc.core.dims.parse("no_such_size")
    with pytest.raises(nnc.GraphError, match="no graph in use has the sizes"):
        nnc.zeros((orphan,))


def test_detach_is_saved_and_costs_no_copy(tmp_path):
    g = nnc.Graph()
    x = g.input("x", ("n",))
    g.output("y", (x * x.detach()).sum())
    g.save(tmp_path / "model.yaml")
    g = nnc.load(tmp_path / "model.yaml")
    g.output("dx", *g.backward("y", "x"))
    plan = g.compile()
    assert plan.run({"x": np.float32([2, 3])})["dx"].tolist() == [2, 3]
    assert "detach" in str(nnc.describe(g))
    assert "detach" not in [node.command for node in nnc.describe(plan).nodes]

"""Products with constant weights: one packed form for any number of rows, at 16 bits if given."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import cpu
from nnc.backends.base import find_backend
from nnc.core.layout import Layout
from tests.graph.helpers import assert_same_bits, noise, operations, results, total
from tests.targets import read

HALVES = pytest.mark.parametrize("half", ["float16", "bfloat16"])
# These cross the edges of register tiles, and the limit of the kernel for few rows.
ROWS = [1, 2, 3, 4, 5, 6, 7, 13, 24, 25, 64, 65]


def rounded(half, *shape, seed=0):
    return noise(*shape, seed=seed).astype(nnc.DType(half).numpy)


def widened(w):
    return w if w.dtype == "float32" else w.graph.add(cmd.datatype_conversion("float32"), [w])


def layer(w, transposed=False, dtype="float32"):
    graph = nnc.Graph()
    x, w = graph.input("x", ("rows", w.shape[transposed]), dtype), graph.parameter("w", w)
    w = widened(w) if dtype == "float32" else w
    graph.output("y", graph.add(cmd.gemm(transpose_b=transposed), [x, w]))
    return graph


def run(target, plan, **feed):
    outputs = plan.run({name: target.tensor(array) for name, array in feed.items()})
    return {name: read(tensor) for name, tensor in outputs.items()}


def constants(plan):
    """The layouts of the weights and packs that the latest run read."""
    return [
        each.pack.layout if each.pack else each.symbol.spec
        for each in plan.executor.latest.constants
    ]


@pytest.mark.native
@HALVES
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(3, 5), (37, 1), (70, 3), (9, 64), (530, 147)])
def test_halves_give_the_bits_of_float32(depth, columns, transposed, half, target):
    w = rounded(half, *((columns, depth) if transposed else (depth, columns)))
    narrow, wide, both = (
        target.compile(layer(each, transposed, dtype))
        for each, dtype in [(w, "float32"), (w.astype("float32"), "float32"), (w, half)]
    )
    for rows in ROWS:
        x = rounded(half, rows, depth, seed=1).astype("float32")
        expected = run(target, wide, x=x)
        matrix = (w.T if transposed else w).astype("float64")
        assert (abs(expected["y"] - x @ matrix) <= 1e-6 * abs(x) @ abs(matrix)).all()
        assert_same_bits(run(target, narrow, x=x), expected)
        if target.device == "cpu":  # cuBLAS has kernels of its own for 16-bit products
            found = run(target, both, x=x.astype(w.dtype))
            assert_same_bits(found, {"y": expected["y"].astype(w.dtype)})


@pytest.mark.native
@pytest.mark.large
@HALVES
@pytest.mark.parametrize("rows", [1, 30])
def test_every_half_is_widened_exactly(rows, half, target):
    w = np.arange(1 << 16, dtype=np.uint16).view(nnc.DType(half).numpy)[None]
    found = run(target, target.compile(layer(w)), x=np.ones((rows, 1), np.float32))["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, w.astype("float32").repeat(rows, 0))


@pytest.mark.native
@HALVES
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(37, 3), (70, 21), (45, 290), (8200, 2)])
def test_halves_that_are_not_constant(depth, columns, transposed, half, target):
    """Such weights are read where they are, by other kernels than packed ones."""
    w = rounded(half, *((columns, depth) if transposed else (depth, columns)))
    w[0, 0], w[-1, -1], w[1, 1] = np.inf, np.nan, 2.0**-20
    gemm = cmd.gemm(transpose_b=transposed)
    for rows in (1, 2, 7, 30):
        x = rounded(half, rows, depth, seed=1)
        expected = target.compute(gemm, x.astype("float32"), w.astype("float32"))
        found = target.compute(gemm, x, w)
        if target.device == "cpu":
            assert_same_bits({"y": found}, {"y": expected.astype(w.dtype)})
        np.testing.assert_allclose(found.astype("float32"), expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("isa", cpu.available_isas())
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_packed_form_serves_any_number_of_rows(transposed, dtype, isa):
    backend, gemm = find_backend(f"cpu:{isa}", "cpu"), cmd.gemm(transpose_b=transposed)

    def packs(rows, depth, columns):
        shapes = (
            (rows, depth),
            (columns, depth) if transposed else (depth, columns),
            (rows, columns),
        )
        x, w, y = (Layout.dense(shape, nnc.DType(dtype)) for shape in shapes)
        subprogram = backend.prepare(gemm.resolve([x.spec, w.spec]), [x, w, None], [y], [1])
        read = {each.buffer for step in subprogram.steps for each in step.operands if each}
        assert all(pack.layout.dtype == dtype for pack in subprogram.packs)
        return 2 in read, tuple(pack.key for pack in subprogram.packs)

    sizes = [(576, 192), (1536, 576), (576, 49152), (768, 2), (64, 10), (4, 20), (9000, 100)]
    for depth, columns in sizes:
        forms = {packs(rows, depth, columns) for rows in (1, 2, 5, 8, 16, 25, 100, 257, 1024)}
        assert len(forms) == 1, (depth, columns)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_row_does_not_depend_on_the_other_rows_or_the_threads(dtype, set_threads):
    plan, x = layer(noise(1100, 200, dtype=dtype)).compile(), noise(60, 1100, seed=1)
    whole = results(plan, x=x)["y"]
    for threads in (1, 2, 5):
        set_threads(threads)
        for rows in (1, 4, 8, 20):
            np.testing.assert_array_equal(results(plan, x=x[:rows])["y"], whole[:rows])


def language_model(dtype, half):
    """The embedding is also the output projection, and views stand on both sides of conversions."""
    graph = nnc.Graph()

    def weight(name, *shape):
        return graph.parameter(name, rounded(half, *shape).astype(dtype))

    table = widened(weight("table", 70, 32))
    x = graph.add(cmd.index_select(), [table, graph.input("ids", ("length",), "int64")])
    heads = widened(weight("heads", 2, 32, 16).permute(1, 0, 2)).reshape(32, 32)
    h = graph.add(cmd.gemm(), [x, heads, widened(weight("bias", 32))])
    h = graph.add(cmd.gelu(), [graph.add(cmd.add(), [h, x])])
    h = graph.add(cmd.gemm(), [h, widened(weight("joined", 32, 96))[:, 32:64]])
    graph.output("y", graph.add(cmd.gemm(), [h, table.permute(1, 0)]))
    return graph


@HALVES
def test_conversions_sink_through_views_and_into_consumers(half, target):
    narrow, wide = (target.compile(language_model(dtype, half)) for dtype in (half, "float32"))
    for ids in ([3], [69, 0, 3, 3], range(40)):
        ids = np.array(ids)
        found, expected = (run(target, plan, ids=ids)["y"] for plan in (narrow, wide))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
        if target.backend.startswith("cpu"):
            np.testing.assert_array_equal(found, expected)
            assert [each.size for each in constants(narrow) if each.dtype != half] == [32]
            assert operations(narrow).count("fused") == 3
            assert "gelu" not in operations(narrow)


@HALVES
def test_other_consumers_of_a_conversion(half, target):
    graph, w, x = nnc.Graph(), rounded(half, 20, 20), noise(20, 20, seed=1)
    wide, given = widened(graph.parameter("w", w)), graph.input("x", x.shape)
    graph.output("right", graph.add(cmd.gemm(), [given, wide]))
    graph.output("left", graph.add(cmd.gemm(transpose_a=True), [wide, given]))
    graph.output("square", graph.add(cmd.gemm(), [wide, wide]))
    graph.output("sum", graph.add(cmd.add(), [given, wide]))
    graph.output("blend", graph.add(cmd.index_select(), [wide, graph.input("at", (1,))]))
    graph.output("wide", wide)
    plan = target.compile(graph)
    for seed in (0, 2):
        graph.assign("w", rounded(half, 20, 20, seed=seed))
        w = rounded(half, 20, 20, seed=seed).astype("float32")
        found = run(target, plan, x=x, at=np.float32([2.25]))
        blend = 0.75 * w[2:3] + 0.25 * w[3:4]
        for name, expected in zip(found, (x @ w, w.T @ x, w @ w, x + w, blend, w), strict=True):
            np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5, err_msg=name)


@HALVES
@pytest.mark.parametrize("trained", [["bias"], ["bias", "table", "heads"]])
def test_training_through_sunk_conversions(trained, half):
    def losses(optimize):
        graph = language_model(half, half)
        loss = graph.output("loss", total(graph.add(cmd.tanh(), [graph["y"]])))
        plan = graph.minimize(loss, cmd.sgd(rate=1e-3), wrt=trained).compile(optimize=optimize)
        return [results(plan, ids=np.arange(9))["loss"] for _ in range(3)]

    found = losses(optimize=True)
    assert found[0] != found[1]
    np.testing.assert_allclose(found, losses(optimize=False), rtol=1e-4)


@pytest.mark.parametrize("isa", cpu.available_isas())
@HALVES
def test_copies_of_halves_keep_every_bit(half, isa):
    """Packing is made of such copies, and must not even change the payload of a NaN."""
    bits = np.arange(259 * 255).astype(np.uint16).reshape(259, 255)
    for view in (lambda x: x, np.transpose, lambda x: x[::-1, ::3], lambda x: x[3:, :250].T):
        x = view(bits.view(nnc.DType(half).numpy))
        y = np.empty(x.shape, x.dtype)
        nnc.cmd_exec(cmd.data_transfer(), [x], [y], backend=f"cpu:{isa}")
        np.testing.assert_array_equal(y.view(np.uint16), view(bits))

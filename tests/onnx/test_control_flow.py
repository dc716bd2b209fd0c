"""If, Loop and Scan, against ONNX Runtime, straight and after conversion."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import nnc
from nnc import onnx_backend
from nnc.ir.control import ControlFlow, all_nodes
from tests.onnx.models import assert_close, check, commands, noise, write

YES, NO = np.array(True), np.array(False)
SQUEEZE = """
    one = Constant <value_ints = [1]> ()
    size = Shape <start = 1, end = 2> (x)
    is_one = Equal (size, one)
    h = If (is_one) <
        then_branch = a () => (float[] p) { p = Squeeze (x, one) },
        else_branch = b () => (float[] q) { q = Identity (x) }>
"""
RECURRENCE = """
    y, ys = Loop (M, "", x) <
        body = b (int64 i, bool c, float[] h) => (bool d, float[] g, float[] r) {
        p = MatMul (h, W)
        g = Tanh (p)
        r = Neg (g)
        %s
    }>
"""
GOES_ON = "d = Identity (c)"
STOPS = "two = Constant <value_int = 2> () d = Less (i, two)"


def is_one_native_call(graph):
    return not any(node.operation.defined_dimensions for node in all_nodes(graph.function().nodes))


def inner_commands(graph):
    return [node.operation.name for node in all_nodes(graph.function().nodes)]


def refusal(path):
    with pytest.raises(nnc.FileError) as caught:
        nnc.load(path)
    return str(caught.value)


def test_nested_branches_with_outer_names_and_initializers_of_one_name(tmp_path):
    text = """(bool c, bool[1] d, float[n, 2] x) => (float[] y) {
        h = Relu (x)
        y = If (c) <
            then_branch = a () => (float[] z) <float[2] w = {1.5, 2}> {
                t = Mul (h, w)
                z = If (d) <
                    then_branch = aa () => (float[] u) { u = Add (t, x) },
                    else_branch = ab () => (float[] u) { u = Sub (t, w) }>
            },
            else_branch = b () => (float[] t) <float[2] w = {3, 4.5}> { t = Div (h, w) }>
    }"""
    feeds = [{"c": c, "d": d[None], "x": noise(3, 2)} for c in (YES, NO) for d in (YES, NO)]
    graph = check(write(tmp_path, text), *feeds)
    assert is_one_native_call(graph)
    assert sorted(graph.parameters) == ["w", "w_0"]


@pytest.mark.parametrize("size", [1, 3])
def test_an_if_that_shapes_decide_costs_no_node(size, tmp_path):
    text = f"(float[n, {size}, 2] x) => (float[] y) {{ {SQUEEZE} y = Relu (h) }}"
    graph, x = nnc.load(write(tmp_path, text)), noise(4, size, 2)
    assert commands(graph) == ["relu"]
    assert_close(graph(x).numpy(), np.maximum(x[:, 0] if size == 1 else x, 0))


@pytest.mark.parametrize(
    ("output", "last", "size"),
    [("", "Relu", 1), ("a, b, c", "Relu", 3), ("", "Transpose <perm = [2, 1, 0]>", 3)],
)
def test_a_squeeze_of_a_named_size_takes_the_rank_that_fits(output, last, size, tmp_path):
    text = f"(float[n, m, 2] x) => (float[{output}] y) {{ {SQUEEZE} y = {last} (h) }}"
    path, other = write(tmp_path, text), {"x": noise(4, 4 - size, 2)}
    graph = check(path, {"x": noise(4, size, 2)})
    assert set(commands(graph)) <= {"relu"}
    for each in (graph, nnc.load(path.with_suffix(".yaml"))):
        with pytest.raises(nnc.ShapeError):
            each.compile().run(other)
    if last == "Relu":
        found = onnx_backend.prepare(onnx.load(path)).run(other)[0]
        assert_close(found, np.maximum(other["x"][:, 0] if size > 1 else other["x"], 0))


def test_a_branch_that_named_sizes_rule_out_need_not_fit_them(tmp_path):
    text = """(float[n] x) => (float[] y) {
        four = Constant <value_ints = [4]> ()
        size = Shape (x)
        fits = Equal (size, four)
        y = If (fits) <
            then_branch = a () => (float[] p) { r = Reshape (x, four) p = ReduceMax (r) },
            else_branch = b () => (float[] q) { q = ReduceSum (x) }>
    }"""
    assert is_one_native_call(check(write(tmp_path, text), {"x": noise(4)}, {"x": noise(3)}))


def test_a_branch_that_is_never_taken_need_not_be_importable(tmp_path):
    text = """(float[2] x) => (float[] y) {
        c = Constant <value = bool {0}> ()
        y = If (c) <
            then_branch = a () => (float[] p) <string[1] s = {"a"}> { p = vendor.Magic (x, s) },
            else_branch = b () => (float[] q) { q = Relu (x) }>
    }"""
    assert commands(nnc.load(write(tmp_path, text))) == ["relu"]


def test_branches_of_different_sizes(tmp_path):
    text = """(bool use_cache, float[p, 2] past, float[n, 2] x) => (float[] y, float[] present) {
        y, present = If (use_cache) <
            then_branch = a () => (float[] y1, float[] k1) {
                k1 = Concat <axis = 0> (past, x) y1 = Relu (x) },
            else_branch = b () => (float[] y2, float[] k2) { k2 = Identity (x) y2 = Neg (x) }>
    }"""
    feeds = [{"use_cache": c, "past": noise(3, 2), "x": noise(2, 2)} for c in (YES, NO)]
    check(write(tmp_path, text), *feeds)


def test_a_refusal_lists_what_is_inside_sub_graphs(tmp_path):
    text = """(bool c, int64 M, float[2] x) => (float[] y, float[] z, float[] w) {
        y = If (c) <
            then_branch = a () => (float[] p) { p = vendor.First (x) },
            else_branch = b () => (float[] q) { t = vendor.Second (x) q = Relu <odd = 1> (t) }>
        z = Loop (M, "", y) <body = b (int64 i, bool c1, float[] h) => (bool c2, float[] g) {
            c2 = Identity (c1) g = vendor.Third (h) }>
        w = If (c) <
            then_branch = a () => (float[] p) { p = ReduceSum <keepdims = 0> (x) },
            else_branch = b () => (float[] q) { q = Relu (x) }>
    }"""
    message = refusal(write(tmp_path, text))
    for part in ("First", "Second", "Third", "attribute odd", "rank 0, and the other 1"):
        assert message.count(part) == 1
    assert len(message.splitlines()) == 6


@pytest.mark.parametrize("test", [GOES_ON, STOPS])
@pytest.mark.parametrize("count", [0, 5, "input", 2**63 - 1])
def test_loops_with_scan_outputs(count, test, tmp_path):
    if test == GOES_ON and count == 2**63 - 1:
        count = -1
    declared, stored = ("int64 M, ", {}) if count == "input" else ("", {"M": np.int64(count)})
    text = f"({declared}float[n, 3] x) => (float[] y, float[] ys) {{ {RECURRENCE % test} }}"
    path, x = write(tmp_path, text, W=noise(3, 3), **stored), noise(2, 3)
    if count in (0, -1):  # ONNX Runtime cannot tell the shape of the rows
        y, ys = nnc.load(path)(x)
        assert (y.tolist(), ys.shape) == (x.tolist(), (0, 2, 3))
        return
    feeds = [{"x": x, "M": np.array(m)} for m in (1, 4)] if declared else [{"x": x}]
    graph = check(path, *feeds)
    if test == GOES_ON or count == 5:
        assert not any(
            n.operation.fresh for n in graph.nodes if isinstance(n.operation, ControlFlow)
        )


@pytest.mark.parametrize("test", [GOES_ON, STOPS])
def test_the_gradient_of_a_loop(test, tmp_path):
    text = f"(double[2, 3] x) => (double[] y, double[] ys) {{ {RECURRENCE % test} }}"
    x, w = noise(2, 3).astype(float), noise(3, 3).astype(float)
    graph = nnc.load(write(tmp_path, text.replace("float", "double"), W=w, M=np.int64(5)))
    loss = graph["y"].sum() + (graph["ys"] ** 2).sum()
    graph.output("slope", graph.backward(loss, [graph["W"]])[0])

    def expected(w):
        h, total = nnc.tensor(x), 0
        for _ in range(5 if test == GOES_ON else 3):
            h = nnc.tanh(h @ w)
            total = total + (h**2).sum()
        return total + h.sum()

    assert_close(graph(x)[-1].numpy(), nnc.grad(expected)(nnc.tensor(w)).numpy())


def test_a_while_loop_with_a_function_and_a_fused_pattern(tmp_path):
    text = """(bool go, float[n] x) => (float[] y) {
        y = Loop ("", go, x) <body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {
            g = vendor.Step <factor = 2.0> (h)
            top = ReduceMax <keepdims = 0> (g)
            bound = Constant <value_float = 50.0> ()
            d = Less (top, bound)
        }>
    }
    <domain: "vendor", opset_import: ["": 17]>
    Step <factor> (a) => (b) {
        size = Size (a)
        is_set = Cast <to = 9> (size)
        b = If (is_set) <
            then_branch = t () => (float[] r) {
                k = Constant <value_float: float = @factor> ()
                s = Sigmoid (a) m = Mul (a, s) r = Add (m, k) },
            else_branch = e () => (float[] r) { r = Identity (a) }>
    }"""
    graph = check(write(tmp_path, text), *({"go": go, "x": noise(3)} for go in (YES, NO)))
    assert is_one_native_call(graph)
    assert "swish" in inner_commands(graph)


def test_nested_loops_whose_carried_value_grows(tmp_path):
    text = """(int64 M, float[n] x) => (float[] y) {
        y = Loop (M, "", x) <body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {
            d = Identity (c)
            t = Loop (i, "", x) <body = b (int64 j, bool e, float[] u) => (bool f, float[] v) {
                f = Identity (e) v = Add (u, x) }>
            g = Concat <axis = 0> (h, t)
        }>
    }"""
    check(write(tmp_path, text), *({"M": np.array(m), "x": noise(2)} for m in (0, 3)))


def test_a_loop_whose_rank_grows_is_unrolled(tmp_path):
    text = """(%sfloat[n] x) => (float[] y) {
        y = Loop (M, "", x) <body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {
            d = Identity (c) zero = Constant <value_ints = [0]> () g = Unsqueeze (h, zero) }>
    }"""
    check(write(tmp_path, text % "", M=np.int64(3)), {"x": noise(2)})
    assert "number of rounds must not depend" in refusal(write(tmp_path, text % "int64 M, "))


def test_scan_along_other_axes_and_backwards(tmp_path):
    text = """(float[2] s, float[2, t] x, float[t, 2] z) => (float[] y, float[] a, float[] b) {
        y, a, b = Scan (s, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = b (float[2] h, float[2] p, float[2] q) => (float[2] g, float[2] u, float[2] v) {
                m = Mul (h, p) g = Add (m, q) u = Neg (g) v = Relu (g) }>
    }"""
    feeds = [{"s": noise(2), "x": noise(2, t), "z": noise(t, 2)} for t in (1, 4)]
    assert is_one_native_call(check(write(tmp_path, text), *feeds))


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_of_opset_8_with_lengths(direction, tmp_path):
    text = f"""(int64[2] n, float[2, 3] s, float[2, 4, 3] x) => (float[] y, float[] ys) {{
        y, ys = Scan (n, s, x) <num_scan_inputs = 1, directions = [{direction}],
            body = b (float[3] h, float[3] p) => (float[3] g, float[3] u) {{
                g = Add (h, p) u = Neg (g) }}>
    }}"""
    check(write(tmp_path, text, 8), {"n": np.array([4, 2]), "s": noise(2, 3), "x": noise(2, 4, 3)})


@pytest.mark.parametrize(("spare", "is_native"), [(1, True), (0, False)])
def test_a_window_that_always_fits_needs_no_computed_size(spare, is_native, tmp_path):
    text = """(float[n, 2] x) => (float[] y) {
        rows = Shape <end = 1> (x)
        M = Sub (rows, SPARE)
        zero = Constant <value_floats = [0.0, 0.0]> ()
        y = Loop (M, "", zero) <body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {
            d = Identity (c)
            start = Unsqueeze (i, AXES) end = Add (start, TWO)
            window = Slice (x, start, end, AXES)
            total = ReduceSum <keepdims = 0> (window, AXES) g = Add (h, total) }>
    }"""
    path = write(tmp_path, text, SPARE=spare, AXES=[0], TWO=2)
    graph = check(path, *({"x": noise(n, 2)} for n in (0, 1, 4)))
    assert is_one_native_call(graph) == is_native


@pytest.mark.parametrize("output", ["y", "ys"])
def test_a_condition_that_only_decides_whether_a_loop_starts(output, tmp_path):
    body = (RECURRENCE % GOES_ON).replace('""', "go")
    text = f"(bool go, float[2, 3] x) => (float[] {output}) {{ {body} }}"
    path, x = write(tmp_path, text, W=noise(3, 3), M=np.int64(3)), noise(2, 3)
    found = check(path, {"go": YES, "x": x})(NO, x).numpy()
    assert_close(found, x if output == "y" else np.zeros((0, 2, 3), np.float32))


def test_a_merged_decoder(tmp_path):
    """Both branches hold the whole decoder, under the same names. The first step has no cache."""
    model = onnx.load(Path(__file__).parent / "exports/llama-sdpa-script.onnx")
    graph, helper = model.graph, onnx.helper
    cache = [value for value in graph.input if value.name.startswith("past")]
    later = helper.make_graph(graph.node, "later", [], graph.output)
    emptying = [helper.make_node("Constant", [], [f"#{n}"], value_ints=[n]) for n in (0, 2)]
    emptying += [
        helper.make_node("Slice", [x.name, "#0", "#0", "#2"], [f"no {x.name}"]) for x in cache
    ]
    first = helper.make_graph([*emptying, *graph.node], "first", [], graph.output)
    for node in first.node[len(emptying) :]:
        node.input[:] = ["no " * name.startswith("past") + name for name in node.input]
    outputs = [value.name for value in graph.output]
    del graph.node[:], graph.value_info[:]
    graph.node.append(
        helper.make_node("If", ["use_cache_branch"], outputs, then_branch=later, else_branch=first)
    )
    graph.input.append(
        helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    onnx.save(model, tmp_path / "merged.onnx")

    _, heads, _, depth = (size.dim_value for size in cache[0].type.tensor_type.shape.dim)
    feeds = [
        {
            "input_ids": np.array([[7, 3]]),
            "attention_mask": np.ones((1, 2 + 3 * flag), np.int64),
            "use_cache_branch": flag[None],
            **{x.name: noise(1, heads, 3, depth, seed=i) for i, x in enumerate(cache)},
        }
        for flag in (YES, NO)
    ]
    names = inner_commands(check(tmp_path / "merged.onnx", *feeds))
    assert names.count("scaled_dot_product_attention") == len(cache)


def test_a_function_takes_a_branch_as_an_attribute(tmp_path):
    text = """(bool c, float[2] a) => (float[] y) {
        x = Neg (a)
        y = vendor.Maybe <change = g () => (float[] r) { r = Exp (x) }> (c, a)
    }
    <domain: "vendor", opset_import: ["": 17]>
    Maybe <change> (c, x) => (y) {
        y = If (c) <
            then_branch: graph = @change, else_branch = e () => (float[] r) { r = Identity (x) }>
    }"""
    graph, a = nnc.load(write(tmp_path, text)), noise(2)
    assert_close(graph(YES, a).numpy(), np.exp(-a))
    assert_close(graph(NO, a).numpy(), a)


def test_a_weight_inside_a_body_can_be_replaced_and_trained(tmp_path):
    text = """(float[t, 2] x) => (float[] y) {
        zero = Constant <value_floats = [0.0, 0.0]> ()
        y = Scan (zero, x) <num_scan_inputs = 1,
            body = b (float[2] h, float[2] p) => (float[2] g) <float[2] gain = {5, 7}> {
                m = Mul (p, gain) g = Add (h, m) }>
    }"""
    graph = nnc.load(write(tmp_path, text), weights={"gain": np.float32([1, 2])})
    x = noise(3, 2)
    graph.minimize(graph["y"].sum(), nnc.cmd.sgd(1)).compile().run({"x": x})
    assert_close(graph.parameters["gain"].numpy(), np.float32([1, 2]) - x.sum(0))

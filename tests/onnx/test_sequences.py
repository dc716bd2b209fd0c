"""Sequences and optionals, against ONNX Runtime, straight and after conversion."""

import numpy as np
import onnx
import pytest

import nnc
from nnc import onnx_backend
from tests.onnx.models import assert_close, check, commands, noise, peer, write
from tests.onnx.test_control_flow import NO, YES, is_one_native_call, refusal

# Appends what `item` makes of row i of x, for each row.
COLLECT = """
    shape = Shape (x)
    zero = Constant <value_int = 0> ()
    axis = Constant <value_ints = [0]> ()
    rows = Gather (shape, zero)
    empty = SequenceEmpty ()
    s = Loop (rows, "", empty) <
        body = b (int64 i, bool c, seq(float) old) => (bool d, seq(float) new) {
            d = Identity (c)
            row = Gather (x, i)
            %s
            new = SequenceInsert (old, item)
    }>
"""
EQUAL = COLLECT % "item = Relu (row)"
GROWING = (
    COLLECT % "end = Unsqueeze (rows, axis) k = Unsqueeze (i, axis) item = Slice (row, k, end)"
)
READING = COLLECT % "k = SequenceLength (old) f = Cast <to = 1> (k) item = Mul (row, f)"


def test_a_list_of_known_length_costs_no_node(tmp_path):
    text = """(float[n, 3] x) => (float[] y) {
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        last = Constant <value_int = -1> ()
        item = SequenceAt (parts, last)
        zero = Constant <value_int = 0> ()
        longer = SequenceInsert (parts, item, zero)
        shorter = SequenceErase (longer)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (shorter)
    }"""
    assert commands(check(write(tmp_path, text), {"x": noise(2, 3)})) == ["concat"]


@pytest.mark.parametrize("collect", [EQUAL, READING])
@pytest.mark.parametrize("how", ["axis = 0", "axis = -1", "axis = 1, new_axis = 1"])
def test_appending_in_a_loop(collect, how, tmp_path):
    text = f"(float[n, 2, m] x) => (float[] y) {{ {collect} y = ConcatFromSequence <{how}> (s) }}"
    graph = check(write(tmp_path, text), {"x": noise(1, 2, 3)}, {"x": noise(4, 2, 1)})
    if collect == EQUAL:
        assert is_one_native_call(graph)
        assert graph(noise(0, 2, 3)).size == 0
        graph.output("slope", graph.backward(graph["y"].sum(), [graph["x"]])[0])
        assert_close(graph(x := noise(3, 2, 2))[1].numpy(), (x > 0).astype(np.float32))


@pytest.mark.parametrize("collect", [EQUAL, GROWING])
def test_positions_that_a_run_gives(collect, tmp_path):
    text = f"""(int64 p, int64 q, float[n, 4, 2] x) => (float[] y, float[] z, int64 length) {{
        {collect}
        z = SequenceAt (s, p)
        longer = SequenceInsert (s, z, q)
        shorter = SequenceErase (longer, p)
        length = SequenceLength (shorter)
        y = ConcatFromSequence <axis = 0> (shorter)
    }}"""
    places = [(0, 3), (-1, 0), (1, -2)]
    feeds = [{"p": np.array(p), "q": np.array(q), "x": noise(3, 4, 2)} for p, q in places]
    plan = check(write(tmp_path, text), *feeds).compile()
    for p, q in [(3, 0), (0, 4), (0, -4)]:
        with pytest.raises(nnc.BoundsError):
            plan.run(feeds[0] | {"p": p, "q": q})


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("split", ["int64[k]", "int64"])
def test_splitting_by_data_and_mapping(axis, split, tmp_path):
    text = f"""({split} lengths, float[a, b, c] x) => (float[] y) {{
        parts = SplitToSequence <axis = {axis}> (x, lengths)
        mapped = SequenceMap (parts) <body = b (float[] p) => (float[] q) {{
            q = Softmax <axis = {axis}> (p) }}>
        y = ConcatFromSequence <axis = {axis}> (mapped)
    }}"""
    lengths = np.array([1, 3, 1] if "k" in split else 2)
    check(write(tmp_path, text), {"lengths": lengths, "x": noise(5, 5, 5)})


def test_branches_give_lists_of_different_lengths_or_nothing(tmp_path):
    text = """(bool c, float[n] x) => (float[] y, bool has) {
        s, o = If (c) <
            then_branch = a () => (seq(float[]) p, optional(float[]) u) {
                p = SequenceConstruct (x) u = Optional <type: type_proto = float[]> () },
            else_branch = b () => (seq(float[]) q, optional(float[]) v) {
                t = Concat <axis = 0> (x, x) q = SequenceConstruct (t, x) v = Optional (x) }>
        y = ConcatFromSequence <axis = 0> (s)
        has = OptionalHasElement (o)
    }"""
    check(write(tmp_path, text), *({"c": c, "x": noise(3)} for c in (YES, NO)))


@pytest.mark.parametrize("collect", [EQUAL, GROWING])
def test_a_sequence_as_an_output(collect, tmp_path):
    path = write(tmp_path, f"(float[n, 4, 2] x) => (seq(float[]) s) {{ {collect} }}")
    names = ["s.stacked"] if collect == EQUAL else ["s.values", "s.shapes"]
    assert list(nnc.load(path).outputs) == names
    feed = {"x": noise(3, 4, 2)}
    found = onnx_backend.prepare(onnx.load(path)).run(feed)[0]
    for pair in zip(found, peer(path).run(None, feed)[0], strict=True):
        assert_close(*pair)


def test_refusals(tmp_path):
    text = """(seq(float[]) s, float[2] x) => (float[] y, float[] z, float[] w) {
        y = ConcatFromSequence <axis = 0> (s)
        pair = SequenceConstruct (x, x)
        z = Relu (pair)
        two = Constant <value_int = 2> ()
        w = SequenceAt (pair, two)
    }"""
    message = refusal(write(tmp_path, text))
    assert "supported only by nnc.onnx_backend (input 's')" in message
    assert "input 'pair' must be a tensor" in message
    assert "position 2 is outside a sequence of 2 elements" in message


@pytest.mark.parametrize(
    "appending",
    [
        "one = SequenceInsert (old, row) other = Neg (row) longer = SequenceInsert (one, other)",
        """top = ReduceMax <keepdims = 0> (row) is_kept = Greater (top, BOUND)
        longer = If (is_kept) <
            then_branch = t () => (seq(float[]) p) { p = SequenceInsert (old, row) },
            else_branch = e () => (seq(float[]) q) { q = Identity (old) }>""",
        """longer = Loop (i, "", old) <
            body = b (int64 j, bool e, seq(float[]) u) => (bool f, seq(float[]) v) {
                f = Identity (e) earlier = Gather (x, j) v = SequenceInsert (u, earlier) }>""",
    ],
    ids=["twice", "in a branch", "in a loop"],
)
@pytest.mark.parametrize("test", ["Identity (c)", "Less (i, LAST)"])
def test_other_ways_to_append(appending, test, tmp_path):
    text = f"""(float[n, 2] x) => (float[] y) {{
        shape = Shape <end = 1> (x)
        first = Gather (x, LAST)
        start = SequenceConstruct (first)
        s = Loop (shape, YES, start) <
            body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) longer) {{
                d = {test}
                row = Gather (x, i)
                {appending}
        }}>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (s)
    }}"""
    check(write(tmp_path, text, LAST=3, YES=YES, BOUND=np.float32(0.3)), {"x": noise(6, 2)})

"""Nodes in any order, nodes that nothing needs, and a model's own functions."""

import itertools

import numpy as np
import pytest

import nnc
from nnc.formats.onnx import translator
from tests.onnx.models import assert_close, check, commands, noise, write
from tests.onnx.test_files import error_of

SIGNATURE = "(float[2, 4] x) => (float[2, 4] y)"
FEED = {"x": noise(2, 4)}


def function(text, opset=17):
    return f'<domain: "vendor", opset_import: ["": {opset}, "vendor": 1]> {text}'


def result(path):
    return nnc.load(path).compile().run(FEED)["y"].numpy()


def test_nodes_in_any_order_give_the_same_graph(tmp_path):
    lines = ["h = MatMul(x, w)", "a = Add(h, b)", "s = Sigmoid(a)", "y = Mul(a, s)"]
    stored = {"w": noise(4, 4), "b": noise(4)}
    for order in itertools.permutations(lines):
        path = write(tmp_path, f"{SIGNATURE} {{ {' '.join(order)} }}", **stored)
        assert commands(check(path, FEED)) == ["gemm", "swish"]


def test_a_long_chain_may_come_last_to_first(tmp_path):
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(1500)))
    path = write(tmp_path, f"{SIGNATURE} {{ y = Relu(v1500) {chain} v0 = Abs(x) }}")
    assert_close(result(path), abs(FEED["x"]))


@pytest.mark.parametrize(
    "unread",
    [
        "words = Cast<to=8>(x)",
        "a = ImageDecoder(x) b = vendor.Special(a)",
        "a = Add(x, nowhere)",
        "a = Relu(b) b = Relu(a)",
        "a = Neg(small)",
        "a = Neg(s)",  # Its reader does not keep a pattern from being recognised.
    ],
)
def test_what_no_output_needs_is_not_looked_at(unread, tmp_path):
    text = f"{SIGNATURE} {{ s = Sigmoid(x) {unread} y = Mul(x, s) }}"
    assert commands(nnc.load(write(tmp_path, text, small=np.ones(2, np.complex64)))) == ["swish"]


SOFTMAX = "F <dim: int = 0> (a) => (b) { b = Softmax<axis: int = @dim>(a) }"


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        ("y = vendor.F(x)", [SOFTMAX]),
        ("y = vendor.F<dim=1>(x)", [SOFTMAX]),
        ("h = vendor.F<dim=1>(x) y = vendor.F(h)", [SOFTMAX]),
        ("y = vendor.F(x)", ["F <dim> (a) => (b) { b = Softmax<axis: int = @dim>(a) }"]),
        (
            "y = vendor.G(x)",
            [SOFTMAX, "G <d: int = 1> (a) => (b) { b = vendor.F<dim: int = @d>(a) }"],
        ),
        ("y = vendor.F(x)", ["F (a, low) => (b) { b = Clip(a, low) }"]),
        ("h = Neg(x) y = vendor.F(h, x)", ["F (x, h) => (b) { y = Sub(x, h) b = Relu(y) }"]),
    ],
)
def test_local_functions(body, functions, tmp_path):
    check(write(tmp_path, f"{SIGNATURE} {{ {body} }} {' '.join(map(function, functions))}"), FEED)


def test_a_function_keeps_the_meaning_of_its_own_opset(tmp_path):
    """Softmax took all axes from the second on until opset 13, and only the last since."""
    old = function("F (a) => (b) { b = Softmax(a) }", opset=11)
    text = "(float[2, 3, 4] x) => (float[] old, float[] new) { old = vendor.F(x) new = Softmax(x) }"
    found = nnc.load(write(tmp_path, text + old)).compile().run({"x": np.zeros((2, 3, 4), "f")})
    np.testing.assert_allclose(found["old"], 1 / 12, rtol=1e-6)
    np.testing.assert_allclose(found["new"], 1 / 4, rtol=1e-6)


DOUBLING = [
    f"F{i} (a) => (b) {{ h = vendor.F{i + 1}(a) b = vendor.F{i + 1}(h) }}" for i in range(40)
]


@pytest.mark.parametrize(
    ("body", "functions", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", [], "these nodes form a cycle: '"),
        ("y = vendor.F(x)", ["F (a) => (b) { b = vendor.F(a) }"], "call themselves: 'F' -> 'F'"),
        ("y = vendor.F(x, x)", [SOFTMAX], "more inputs or outputs than function F"),
        (
            "y = vendor.F(x)",
            ["F (a) => (b) { b = ImageDecoder(a) }"],
            "operator ImageDecoder is not supported",
        ),
        ("y = vendor.F0(x)", DOUBLING, "expand to more than 1,000,000 nodes"),
    ],
)
def test_diagnostics_name_their_cause(body, functions, message, tmp_path):
    text = f"{SIGNATURE} {{ {body} }} {' '.join(map(function, functions))}"
    assert message in error_of(write(tmp_path, text))


def test_a_fault_of_the_importer_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    path = write(tmp_path, f"{SIGNATURE} {{ a = Neg(x) b = ImageDecoder(x) y = Add(a, b) }}")
    monkeypatch.setattr(translator.Translator, "_convert", lambda *_: 1 / 0)
    assert error_of(path).splitlines()[1:] == [
        "  Neg: nnc did not foresee this case, and stopped with ZeroDivisionError: "
        "division by zero (node 'a')",
        "  operator ImageDecoder is not supported (node 'b')",
    ]

"""Type checkers and error messages lead users to the right spelling."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import nnc
from nnc import cmd
from nnc.commands.framework import slots
from nnc.commands.framework.registry import is_built_in, registered


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs mypy")
def test_mypy_infers_results_and_finds_mistakes():
    program = Path(__file__).with_name("typed_program.py")
    command = [sys.executable, "-m", "mypy", program]
    done = subprocess.run(command, cwd=program.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_command_without_one_result_declares_its_own_return_type():
    for declaration in filter(is_built_in, registered.values()):
        required = [slot for slot in slots.parse(declaration.outputs) if not slot.optional]
        if len(required) > 1:
            typed = cmd.top_k | cmd.dynamic_quantize | nnc.commands.optimizers.Optimizer
            assert issubclass(declaration, typed)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("matmul", "gemm"),
        ("silu", "swish"),
        ("SiLU", "swish"),
        ("cross_entropy", "softmax_crossentropy"),
        ("conv2d", "convolution"),
        ("LayerNorm", "layer_norm"),
        ("exp", "ewexp"),
        ("sum", "reduce_sum"),
    ],
)
def test_usual_names_lead_to_commands(name, meant, tmp_path):
    hint = f"did you mean '{meant}'"
    with pytest.raises(AttributeError, match=hint):
        getattr(cmd, name)
    with pytest.raises(nnc.ParameterError, match=hint):
        nnc.command(name)
    path = tmp_path / "model.yaml"
    path.write_text(f"nnc: 1\nnodes: [{{cmd: {name}}}]\noutputs: []")
    with pytest.raises(nnc.Error, match=hint):
        nnc.load(path)


@pytest.mark.parametrize(
    ("text", "kind", "hint"),
    [
        ("cmd.relu(x)", nnc.Error, "cmd.relu()(x)"),
        ("cmd.gemm(x, x)", nnc.Error, "cmd.gemm()(a, b)"),
        ("cmd.top_k(x, 2)", nnc.Error, "cmd.top_k(k)(x)"),
        ("cmd.softmax(dim=1)", nnc.Error, "'axis'"),
        ("cmd.adamw(lr=1)", nnc.Error, "'rate'"),
        ("cmd.reshape", AttributeError, "a view"),
        ("x.sum(dim=0)", TypeError, "'axis'"),
        ("nnc.mean(x, 0, keepdim=True)", nnc.Error, "'keepdims'"),
        ("nnc.tril(x, diagonal=1)", nnc.Error, "'k'"),
        ("nnc.ones(2, 3)", nnc.Error, "one tuple"),
        ("nnc.max(x, x)", nnc.Error, "nnc.maximum"),
        ("x.sum(0, True)", nnc.Error, "keepdims=True"),
        ("nnc.cat", AttributeError, "'concat'"),
        ("nnc.randn", AttributeError, "'random.normal'"),
        ("nnc.random.randint", AttributeError, "'integers'"),
        ("nnc.silu", AttributeError, "cmd.swish("),
        ("nnc.float32", AttributeError, "'float32'"),
        ("x.unsqueeze", AttributeError, "nnc.expand_dims"),
        ("x.backward", AttributeError, "nnc.grad"),
        ("x.softmax", AttributeError, "nnc.softmax"),
        ("x[None].transpose(0, 1)", nnc.Error, "swapaxes(0, 1)"),
    ],
)
def test_other_spellings_lead_to_ours(text, kind, hint):
    for x in (nnc.ones((2, 2)), nnc.Graph().input("x", ("n", 2))):
        with pytest.raises(kind) as raised:
            eval(text, {"nnc": nnc, "cmd": cmd, "x": x})
        assert hint in str(raised.value)


def test_absent_methods_are_not_offered():
    x = nnc.ones((2,))
    assert not hasattr(x, "backward")
    assert all(hasattr(x, name) for name in dir(x) if name != "mT")

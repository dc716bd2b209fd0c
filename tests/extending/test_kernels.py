"""Commands whose arithmetic is a user's C function."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc import cmd, extend, testing

ROOT = Path(__file__).parents[2]
SOURCE = """
#include <nnc_kernel.h>

const char *describe(const nnc_kernel_call *call) {
    const nnc_array *x = &call->inputs[0];
    double facts[] = {x->dtype, x->rank, x->shape[1], x->size, !call->inputs[1].data,
                      call->input_count, call->parameter_count, call->parameters[0]};
    for (int i = 0; i < 8; i++) ((double *)call->outputs[0].data)[i] = facts[i];
    return 0;
}

const char *refuse(const nnc_kernel_call *call) { return call ? "100%s wrong" : 0; }
"""


def compile_library(source, folder):
    (folder / "kernels.c").write_text(source)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{extend.include_dir()}"]
    subprocess.run([*compiler, *options, "kernels.c", "-o", "kernels.so"], cwd=folder, check=True)
    return folder / "kernels.so"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(SOURCE, tmp_path_factory.mktemp("kernels"))


def test_what_a_kernel_is_given(library):
    @extend.register
    class describe(extend.Forward):
        axes: extend.Axes = None
        inputs = "x, w?"

        def infer(self, x, w):
            return extend.Spec((8,), "float64")

    x, dtypes = np.zeros((3, 5), np.int32), ["int32", "float64"]
    extend.forward(describe, backend="cpu")(extend.Kernel(library, "describe", dtypes=dtypes))
    np.testing.assert_equal(describe()(x).numpy(), [4, 2, 5, 15, 1, 2, 1, np.nan])
    with pytest.raises(nnc.DeviceError, match="declines x int8"):
        describe()(x.astype(np.int8))
    with pytest.raises(nnc.ParameterError, match="describe takes only numbers"):
        describe([7, 9])(x)
    kernel = extend.Kernel(library, "describe", dtypes=dtypes, parameters=lambda c: c.axes)
    extend.forward(describe, backend="cpu")(kernel)
    assert describe([7, 9])(x.T, x).tolist() == [4, 2, 3, 15, 0, 2, 2, 7]


def test_a_kernel_that_fails(library):
    extend.forward(cmd.relu, backend="mine")(extend.Kernel(library, "refuse"))
    with pytest.raises(nnc.Error, match=r"^relu: 100%s wrong$"):
        cmd.relu()(np.ones(2, np.float32), backend="mine")
    assert cmd.relu()(np.array([-1.0, 2]), backend="mine").tolist() == [0, 2]


def test_misused_kernels(library, declared):
    with pytest.raises(nnc.Error, match=r"missing\.so"):
        extend.Kernel(library.with_name("missing.so"), "refuse")
    with pytest.raises(nnc.Error, match="has no absent"):
        extend.Kernel(library, "absent")
    with pytest.raises(nnc.DTypeError, match="as float32"):
        extend.Kernel(library, "refuse", dtypes=["float16"])
    with pytest.raises(nnc.DeviceError, match="backend='cpu'"):
        extend.forward(declared)(extend.Kernel(library, "refuse"))
    extend.forward(cmd.data_transfer, backend="mine")(extend.Kernel(library, "refuse"))
    with pytest.raises(nnc.OperandError, match="at most 16 operands, found 18"):
        cmd.data_transfer()(*[nnc.zeros(1)] * 9, backend="mine")


def test_the_manual_mentions_every_name():
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    assert [name for name in extend.__all__ if name not in page] == []


def test_the_example_package(tmp_path, monkeypatch):
    for tool in ("pip", "setuptools"):
        if not importlib.util.find_spec(tool):
            pytest.skip(f"needs {tool}")
    source, site = shutil.copytree(ROOT / "examples/extension", tmp_path / "copy"), tmp_path / "to"
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{site}"}

    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    python("-m", "pip", "install", *offline, "--target", site, source)
    shutil.rmtree(source)
    printed = python(ROOT / "examples/extension/train.py")
    first, *_, last = (float(line.split()[-1]) for line in printed.splitlines())
    assert last < 0.005 < 0.3 < first

    monkeypatch.syspath_prepend(site)
    snake, rng = nnc.command("snake", gain=0.7), np.random.default_rng(0)
    del sys.modules["nnc_snake"]
    for dtype in ("float16", "float32"):
        inputs = [rng.standard_normal(shape).astype(dtype) for shape in [(4, 3, 5), 5]]
        testing.compare_backends(snake, inputs)
        testing.compare_backends(snake, inputs, backward=True)
    assert testing.check_gradient(snake, inputs) == 65

    # A plan of C kernels never calls back into Python.
    monkeypatch.setattr("nnc.extend.implementations.emit_numpy", None)
    graph = nnc.load(ROOT / "examples/extension/wave.yaml")
    plan = graph.minimize(graph["loss"], cmd.sgd(rate=0.1), wrt=["frequency"]).compile()
    plan.run({"x": [[1.0]], "target": [[9.0]]})
    assert graph.parameters["frequency"].tolist() != [1] * 16

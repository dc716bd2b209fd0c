"""Fused kernels take fewer launches, and give what the separate commands give."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cuda import maps
from nnc.native import ffi
from tests.cuda.counting import assert_close, floats, launches, outputs

DTYPES = ["float32", "float16", "bfloat16"]
ROUNDINGS = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}


class Model:
    def __init__(self, dtype):
        self.graph, self.feed, self.dtype = nnc.Graph(), {}, dtype
        self.rng = np.random.default_rng(0)

    def random(self, *shape):
        return nnc.tensor(self.rng.standard_normal(shape), self.dtype)

    def input(self, *shape):
        self.feed[name := f"x{len(self.feed)}"] = self.random(*shape)
        return self.graph.input(name, shape, self.dtype)

    def weight(self, *shape):
        return self.graph.parameter(self.graph.fresh_name("w"), self.random(*shape))

    def compare(self, tolerance=0, **results):
        for name, symbol in results.items():
            self.graph.output(name, symbol)
        fused, plain = (
            outputs(self.graph.compile("cuda:0", optimize=each), self.feed)
            for each in (True, False)
        )
        for name in results:
            assert_close(fused[name], plain[name], tolerance)
        return launches(self.graph)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 16), (3, 7), (1030,)])
def test_a_group_is_one_launch_and_changes_no_bit(dtype, shape):
    model = Model(dtype)
    x, y, row = model.input(*shape), model.input(*shape[::-1]).T, model.input(shape[-1])
    gate = cmd.swish()(x * row) - y
    kept = cmd.where()(cmd.less()(gate, x), cmd.ewsqrt()(gate), cmd.tanh()(gate))
    assert model.compare(gate=gate, kept=kept) == {"fused": 1}


def test_a_rare_formula_or_too_many_values_split_a_group():
    model = Model("float32")
    terms = [cmd.relu()(model.input(9)) for _ in range(10)]
    total = sum(terms[1:], terms[0])
    found = model.compare(y=cmd.relu()(cmd.sin()(total)) * total)
    assert found["formula_sin"] == 1
    assert 1 < found["fused"] < 5


def test_every_opcode_names_a_formula():
    names = [name.removeprefix("NNC_CUDA_OP_") for name in ffi.typeof("nnc_cuda_opcode").relements]
    library = nnc.backends.cuda.runtime.library()
    for name in set(names) - {"none", "rounding"}:
        assert maps.opcode(name)
        assert library.symbol(f"formula_{name}", nnc.DType.FLOAT32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [35, 64, 1100])
@pytest.mark.parametrize("keeps_sum", [False, True])
def test_bias_residual_and_norm_are_one_kernel(dtype, width, keeps_sum):
    model = Model(dtype)
    product = cmd.gemm()(model.input(2, 5, 8), model.weight(8, width), model.weight(width))
    total = product + model.input(2, 5, width)
    y = cmd.layer_norm()(total, model.weight(width), model.weight(width))
    found = model.compare(2 * ROUNDINGS[dtype], y=y, **{"total": total} if keeps_sum else {})
    assert found == {"gemm": 1, "staged_norm_rows": 1}


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (7, 8), (5, 12100)])
def test_a_norm_after_a_product_whose_rows_are_not_staged(rows, width):
    model = Model("bfloat16")
    total = cmd.gemm(transpose_b=True)(model.input(rows, 8), model.weight(width, 8))
    model.compare(2**-6, y=cmd.rmsnorm()(total + model.input(width), model.weight(width)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bias_needs_no_scratch_and_is_added_before_rounding(dtype):
    model = Model(dtype)
    model.graph.output("y", cmd.gemm()(model.input(6, 8), model.weight(8, 5), model.weight(5)))
    assert launches(model.graph) == {"formula_copy": 1, "gemm": 1}
    a, b = (nnc.tensor(each, dtype, "cuda:0") for each in ([[4096, 1]], [[1], [1]]))
    assert cmd.gemm()(a, b, nnc.tensor([-4096], dtype, "cuda:0")).item() == 1


def test_heads_are_multiplied_in_place_even_at_an_odd_address():
    values = np.random.default_rng(0).integers(-3, 4, 1 + 2 * 5 * 3 * 8).astype("f")
    for start in (0, 1):
        host = values[start:][:240].reshape(2, 5, 3, 8).transpose(0, 2, 1, 3)
        heads = nnc.tensor(values, device="cuda:0")[start:][:240].reshape((2, 5, 3, 8))
        heads = heads.permute((0, 2, 1, 3))
        np.testing.assert_array_equal(floats(cmd.gemm(True)(heads, heads)), host.mT @ host)


OPTIMIZERS = [
    cmd.sgd(0.1),
    cmd.sgd(0.1, momentum=0.9, nesterov=True),
    cmd.adamw(rate=0.01),
    cmd.adamw(rate=0.01, amsgrad=True),
    cmd.adam(rate=0.01, amsgrad=True),
    cmd.lamb(rate=0.01),
    cmd.rmsprop(momentum=0.5),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_joint_updates_change_no_bit(optimizer, dtype):
    count = 70 if optimizer.name == "sgd" and dtype == "bfloat16" else 3

    def trained(optimize):
        model = Model(dtype)
        weights = [model.weight(size) for size in (4099, *range(1, count))]
        loss = cmd.ewsum()(*(cmd.reduce_norm2()(each) for each in weights))
        trainer = model.graph.minimize(loss, {"w#2": cmd.sgd(0.5), "*": optimizer}, ema=0.5)
        plan = trainer.compile("cuda:0", outputs=loss, optimize=optimize)
        for _ in range(2):
            plan.run({})
        return list(map(floats, [*model.graph.parameters.values(), *trainer.averages().values()]))

    for joint, single in zip(trained(True), trained(False), strict=True):
        np.testing.assert_array_equal(joint, single)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("activation", [cmd.relu(), cmd.clamp(0, 1), cmd.mish(), None], ids=repr)
def test_batch_norm_takes_its_residual_and_activation(dtype, activation):
    model = Model(dtype)
    x, affine = model.input(6, 5, 3, 3), [model.weight(5) for _ in range(2)]
    total = cmd.batch_norm(training=True)(x, *affine) + model.input(6, 5, 3, 3)
    found = model.compare(y=activation(total) if activation else total)
    if dtype != "float64" and activation != cmd.mish():
        assert found == {"reducer_deviations_squares": 1, "batch_statistics": 1, "fused": 1}

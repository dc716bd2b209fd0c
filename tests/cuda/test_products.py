"""How products reach cuBLAS."""

from pathlib import Path

import numpy as np
import pytest

import nnc
import nnc.cli
from nnc import cmd
from nnc.backends.base import find_backend
from nnc.backends.cuda import contraction
from nnc.backends.cuda.builder import CudaBuilder
from nnc.core.layout import Layout
from tests.commands import placement, trial
from tests.cuda.process import emulated_only
from tests.targets import CUDA, read

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def no_cached_calls():
    """Calls that were planned under other limits must not be reused, in the test or after it."""
    nnc.execute._cache_entry.cache_clear()
    yield
    nnc.execute._cache_entry.cache_clear()


def routine(command, *shapes, dtype=nnc.DType.FLOAT32):
    inputs = [
        shape if isinstance(shape, Layout) else Layout.dense(shape, dtype) for shape in shapes
    ]
    call = command.resolve([layout.spec for layout in inputs])
    inputs += [None] * (len(call.inputs) - len(inputs))
    outputs = [spec and Layout.dense(*spec) for spec in call.outputs]
    return find_backend(None, "cuda:0").prepare(call, inputs, outputs)


@pytest.mark.parametrize("dtype", [nnc.DType.FLOAT32, nnc.DType.BFLOAT16])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_transposed_and_batched_operands_are_not_copied(batch, flip_a, flip_b, dtype):
    a, b = (*batch, *((7, 5) if flip_a else (5, 7))), (*batch, *((9, 7) if flip_b else (7, 9)))
    found = routine(cmd.gemm(flip_a, flip_b), a, b, dtype=dtype)
    assert (len(found.steps), found.scratch_bytes) == (1, 0)


def test_shared_weights_and_sliced_operands_are_not_copied():
    sliced = Layout((5, 7), (20, 1), nnc.DType.FLOAT32)
    for a in ((4, 5, 7), sliced):
        assert len(routine(cmd.gemm(), a, (7, 9)).steps) == 1


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("width", [1, 4])
def test_launches_do_not_grow_with_the_batch_or_the_groups(width, backward):
    def launches(batch, groups):
        command = cmd.convolution(padding=1, groups=groups)
        x, w = (batch, groups * width, 24, 24), (groups * width, width, 3, 3)
        return len(
            (routine(command.backward, x, x, w) if backward else routine(command, x, w)).steps
        )

    assert launches(64, 32) <= launches(4, 4) + 1  # a long sum may take a second stage


def test_workspace_is_bounded():
    found = routine(cmd.convolution(padding=3), (8, 32, 128, 128, 128), (32, 32, 7, 7, 7))
    assert found.scratch_bytes < contraction.WORKSPACE_BYTES + 3 * CudaBuilder.slab_bytes


@pytest.mark.usefixtures("no_cached_calls")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["gemm", "convolution", "convolution_transpose"])
def test_products_in_small_pieces(name, dtype, monkeypatch):
    monkeypatch.setattr(contraction, "WORKSPACE_BYTES", 256)
    monkeypatch.setattr(CudaBuilder, "slab_bytes", 512)
    for each in trial.small_trials(name, dtype) + trial.small_trials(f"{name}.backward", dtype):
        placement.check_on_views(each, CUDA, "dense", "scattered")


@pytest.mark.parametrize("workspace", [256, 4096, 1 << 20])
@pytest.mark.usefixtures("no_cached_calls")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["gemm", "convolution", "convolution_transpose"])
def test_products_split_along_their_depth(name, dtype, workspace, monkeypatch):
    limits = {"MAX_SPLIT_DEPTH": 5, "MAX_SPLIT_DEPTH_16_BITS": 7, "MIN_SPLIT_DEPTH": 3}
    for limit, value in (limits | {"_FEW_CALLS": 2, "WORKSPACE_BYTES": workspace}).items():
        monkeypatch.setattr(contraction, limit, value)
    for each in trial.small_trials(name, dtype) + trial.small_trials(f"{name}.backward", dtype):
        placement.check_on_views(each, CUDA, "dense", "scattered")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"), [((), 1, 1_000_003, 1), ((), 3, 2**18, 2), ((2,), 3, 100_003, 4)]
)
def test_long_products_do_not_drift(batch, m, k, n, dtype):
    a, b = np.full((*batch, m, k), 0.1, dtype), np.ones((*batch, k, n), dtype)
    # One running sum is off by thousands of epsilons here, and the CPU backend by up to 60.
    expected, tolerance = k * float(a.flat[0]), 60 * np.finfo(dtype).eps
    np.testing.assert_allclose(CUDA.compute(cmd.gemm(), a, b), expected, rtol=tolerance)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_gradient_of_a_filter_does_not_drift(groups):
    x, w = np.ones((8, 6, 130, 130), "f"), np.zeros((6, 6 // groups, 3, 3), "f")
    dy, dw = np.full((8, 6, 128, 128), 0.1, "f"), CUDA.tensor(w)
    operands = list(map(CUDA.tensor, (dy, x, w)))
    CUDA.execute(cmd.convolution(groups=groups).backward, operands, [None, dw])
    expected, tolerance = 8 * 128 * 128 * float(dy.flat[0]), 60 * np.finfo("f").eps
    np.testing.assert_allclose(read(dw), expected, rtol=tolerance)


def test_a_long_product_takes_few_steps_and_bounded_memory():
    assert len(routine(cmd.gemm(), (64, 2**25 + 1), (2**25 + 1, 64)).steps) <= 8
    assert routine(cmd.gemm(), (8192, 10**5), (10**5, 8192)).scratch_bytes <= 512 << 20
    assert routine(cmd.gemm(), (8, 512, 8192), (8, 8192, 64)).scratch_bytes == 8 * 512 * 64 * 4


@emulated_only
def test_the_emulated_cublas_sums_in_float32():
    terms = np.array([[2**24, 1, 1, 1, 1]], "f")
    assert CUDA.compute(cmd.gemm(), terms, np.ones((5, 1), "f")).item() == 2**24


def test_tf32_only_on_request():
    fine = CUDA.tensor(np.full((256, 256), 1 + 2.0**-14, "f"))
    identity = CUDA.tensor(np.eye(256, dtype="f"))
    assert read(cmd.gemm()(fine, identity))[0, 0] == 1 + 2.0**-14
    # cuBLAS may ignore the request, and does before Ampere.
    assert read(cmd.gemm()(fine, identity, backend="cuda:tf32"))[0, 0] in (1, 1 + 2.0**-14)


def test_the_command_line_prints_what_the_cpu_does(capsys):
    arguments = ["run", str(EXAMPLES / "edges.yaml"), "--input", f"image={EXAMPLES / 'square.npy'}"]
    here, there = (
        (nnc.cli.main([*arguments, "--device", device]), capsys.readouterr().out)
        for device in ("cpu", "cuda")
    )
    assert here == there
    assert here[0] == 0


def random_weights():
    rng, weights = np.random.default_rng(0), {}

    def layer(conv, bn, *shape):
        weights[f"{conv}.weight"] = (
            rng.standard_normal(shape, "f") / np.prod(shape[1:]).item() ** 0.5
        )
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{bn}.{name}"] = rng.uniform(0.5, 1.5, shape[0]).astype("f")

    layer("conv1", "bn1", 64, 3, 7, 7)
    for stage, (narrow, wide) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        for block, conv in np.ndindex(2, 2):
            prefix, inputs = f"layer{stage}.{block}", wide if block or conv else narrow
            layer(f"{prefix}.conv{conv + 1}", f"{prefix}.bn{conv + 1}", wide, inputs, 3, 3)
        layer(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", wide, narrow, 1, 1)
    layer("fc", "fc_", 10, 512)
    return weights | {"fc.bias": np.zeros(10, "f")}


@pytest.mark.parametrize("size", [32, pytest.param(224, marks=pytest.mark.large)])
def test_resnet_18_agrees_with_the_cpu(size):
    graph = nnc.load(EXAMPLES / "resnet18.yaml", weights=random_weights())
    image = np.random.default_rng(0).standard_normal((2, 3, size, size), "f")
    here, there = (
        read(graph.compile(device).run({"image": image})["logits"]) for device in ("cpu", "cuda")
    )
    assert np.linalg.norm(there - here) < 1e-4 * np.linalg.norm(here)

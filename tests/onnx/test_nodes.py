"""ONNX's own node tests, through `nnc.onnx_backend`.

`python -m tests.onnx.test_nodes` counts how many of them nnc and ONNX Runtime pass.
"""

import functools
import re
import types
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.base import Backend
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import nnc
from nnc import onnx_backend
from nnc.formats.onnx import model_file
from nnc.formats.onnx.constant_propagation import InputValues
from nnc.formats.onnx.importer import import_model
from nnc.formats.onnx.node_passes import OnnxNode
from nnc.formats.onnx.translator import OPERATORS
from tests.onnx.models import commands, peer

LEFT_OUT_DTYPES = re.compile(r"STRING|FLOAT[468].*|U?INT2")
# Their answers are NumPy's random numbers.
DROPOUT = {f"training_dropout{kind}" for kind in ("", "_mask", "_default", "_default_mask")}
RANDOM = re.compile(rf"bernoulli.*|{'|'.join(DROPOUT)}")
# Where the answer is exactly 0, these expect the rounding error of NumPy's float32 FFT, 1.9e-7.
INEXACT = ("dft_inverse", "dft_inverse_opset19")
# ONNX's runner cannot compare the scalar in this one's sequence, even with itself.
INCOMPARABLE = "loop16_seq_none"
LEAST_SHARE = 0.97


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def element_type(declared):
    kind = getattr(declared, declared.WhichOneof("value"))
    return kind.elem_type if isinstance(kind.elem_type, int) else element_type(kind.elem_type)


def interface(case):
    return [value.type for value in (*case.model.graph.input, *case.model.graph.output)]


def is_in_scope(case):
    dtypes = {onnx.TensorProto.DataType.Name(element_type(each)) for each in interface(case)}
    casts_four_bits = dtypes & {"INT4", "UINT4"} and "cast" in case.name
    is_other_gguf = re.search("packed_(iq4_nl|mxfp4|empty)", case.name)  # the last one is Q2_K
    return not (casts_four_bits or is_other_gguf or any(map(LEFT_OUT_DTYPES.fullmatch, dtypes)))


def is_supported(case):
    """True if nnc has the case's operators and dtypes, and so must not refuse it."""
    opset = max(each.version for each in case.model.opset_import)
    try:
        for declared in interface(case):
            model_file.held_as(element_type(declared))
    except nnc.Error:
        return False
    names = (OnnxNode.of(node).operator for node in nodes_of(case.model.graph))
    return all(name in OPERATORS and OPERATORS[name].since <= opset for name in names)


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = collect_testcases()
    return {case.name.removeprefix("test_"): case for case in every if is_in_scope(case)}


def is_quantised(case):
    dtypes = [onnx.TensorProto.DataType.Name(element_type(each)) for each in interface(case)]
    names = [case.name, *dtypes, *(node.op_type for node in nodes_of(case.model.graph))]
    return any(re.search("[Qq]uantize|QLinear|Integer$|INT4", name) for name in names)


def is_answerable(name):
    return not (RANDOM.fullmatch(name) or name in (*INEXACT, INCOMPARABLE))


def counted():
    return [name for name, case in cases().items() if not is_quantised(case)]


def arrays(values):
    is_proto = onnx.TensorProto.__instancecheck__
    return [onnx.numpy_helper.to_array(each) if is_proto(each) else each for each in values]


def check(case, run):
    """Compares as ONNX's runner does, which takes a shape and a dtype to be part of an answer."""
    for inputs, outputs in case.data_sets:
        Runner.assert_similar_outputs(arrays(outputs), run(arrays(inputs)), case.rtol, case.atol)


def failures(names, attempt):
    """Generating the cases takes seconds, so one test runs many, and reports on all."""
    found = {}
    for name in names:
        try:
            attempt(cases()[name])
        except Exception as error:
            found[name] = error
    return found


@pytest.mark.large
@pytest.mark.native
@pytest.mark.one_isa
def test_every_case_is_answered_or_refused(target):
    def prepare(case):
        return onnx_backend.prepare(case.model, target.device, backend=target.backend).run

    failed = failures(filter(is_answerable, cases()), lambda case: check(case, prepare(case)))
    assert not [
        f"{name}: {error!r:.300}"
        for name, error in failed.items()
        if is_supported(cases()[name]) or not isinstance(error, nnc.FileError)
    ]
    passed = [name for name in counted() if is_answerable(name) and name not in failed]
    assert len(passed) >= LEAST_SHARE * len(counted()) > 1900
    inputs, (expected,) = cases()[INCOMPARABLE].data_sets[0]
    (found,) = prepare(cases()[INCOMPARABLE])(inputs)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]
    for name in INEXACT:
        inputs = cases()[name].data_sets[0][0]
        exact = np.fft.ifft(inputs[0] @ np.array([1, 1j]), axis=1)
        y = prepare(cases()[name])(inputs)[0]
        np.testing.assert_allclose(y, np.stack([exact.real, exact.imag], -1), 1e-7, 1e-12)
    for name in DROPOUT:
        x, ratio, _ = inputs = cases()[name].data_sets[0][0]
        y = prepare(cases()[name])(inputs)[0]
        assert 0 < np.count_nonzero(y) < x.size
        np.testing.assert_allclose(y[y != 0], x[y != 0] / (1 - ratio), rtol=1e-6)


def load(case, folder, named=False):
    """The case's graph. If `named`, the sizes of its inputs' first axes are left open."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [value.name for value in model.graph.input]
    feed = dict(zip(names, map(np.asarray, arrays(case.data_sets[0][0])), strict=True))
    for value in model.graph.input if named else ():
        for size in value.type.tensor_type.shape.dim[:1]:
            if size.dim_value > 1 and feed[value.name].ndim > 1:
                size.dim_param = f"n{size.dim_value}"
    onnx.save(model, folder / "model.onnx")
    with model_file.open_model(folder / "model.onnx") as file:
        return nnc.Graph.from_function(import_model(file, {}, InputValues(feed, set())))


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("softmax_axis_1_expanded", "softmax"),
        ("logsoftmax_axis_0_expanded", "log_softmax"),
        ("attention_4d_attn_mask_expanded", "scaled_dot_product_attention"),
        ("rotary_embedding_expanded", "rotary_embedding"),
        ("rotary_embedding_interleaved_expanded", "rotary_embedding"),
    ],
)
def test_expanded_functions_are_recognised(name, command, tmp_path):
    assert command in commands(load(cases()[name], tmp_path))


@pytest.mark.slow
def test_with_a_named_size_after_conversion(tmp_path):
    def attempt(case):
        load(case, tmp_path, named=True).save(tmp_path / "model.yaml")
        plan = nnc.load(tmp_path / "model.yaml").compile(backend="reference")

        def run(inputs):
            feed = dict(zip(plan.inputs, map(np.asarray, inputs), strict=True))
            return [y.numpy() for y in plan.run(feed).values()]

        check(case, run)

    # The expansions only repeat the same few operators at length. A plan takes no packed inputs.
    chosen = [
        name
        for name, case in cases().items()
        if is_supported(case)
        and is_answerable(name)
        and not re.search("_expanded|int4|dequantizepacked", name)
        and all(each.HasField("tensor_type") for each in interface(case))
    ]
    assert not {name: f"{error!r:.300}" for name, error in failures(chosen, attempt).items()}


@functools.cache
def runner_of(backend):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return Runner(backend).test_cases["OnnxBackendNodeModelTest"]


def run_by_onnx(backend, case):
    """Raises if the case fails in ONNX's own runner, or if that skips it."""
    runner_of(backend)(f"{case.name}_cpu").debug()


def test_onnxs_own_runner_drives_the_backend():
    for name in ("reshape_negative_dim", "loop13_seq", "if_opt", "scan9_sum"):
        run_by_onnx(onnx_backend, cases()[name])
    with pytest.raises(nnc.FileError, match="Binarizer is not supported"):
        run_by_onnx(onnx_backend, cases()["ai_onnx_ml_binarizer"])


class Peer(Backend):
    """ONNX Runtime's own backend would skip the cases of the newest opset without trying them."""

    @classmethod
    def prepare(cls, model, *_, **__):
        session = peer(model.SerializeToString())
        names = [value.name for value in model.graph.input]

        def run(inputs):
            values = (np.asarray(x) if isinstance(x, np.generic) else x for x in inputs)
            return session.run(None, dict(zip(names, values, strict=True)))

        return types.SimpleNamespace(run=run)


if __name__ == "__main__":
    ours, theirs = (
        failures(counted(), functools.partial(run_by_onnx, each)) for each in (onnx_backend, Peer)
    )
    total = len(counted())
    print(f"Of {total}, nnc passes {total - len(ours)} and ONNX Runtime {total - len(theirs)}.")
    for name, error in ours.items():
        print(f"{name}: {'refused' if isinstance(error, nnc.FileError) else type(error).__name__}")

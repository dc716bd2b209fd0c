"""ONNX's own node tests, as far as they keep to our operators and dtypes."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import nnc
from nnc.formats.onnx import model_file
from nnc.formats.onnx.importer import OPERATORS
from tests.onnx.models import commands
from tests.targets import REFERENCE, read

# The inputs that give a shape, an axis, a size or a mode, and so must be settled on import.
ARGUMENTS = {
    **dict.fromkeys(("Reshape", "Expand", "Split", "Squeeze", "Unsqueeze", "Tile"), (1,)),
    **dict.fromkeys(("TopK", "OneHot", "CumSum"), (1,)),
    **dict.fromkeys((name for name in OPERATORS if name.startswith("Reduce")), (1,)),
    "ConstantOfShape": (0,),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    "AffineGrid": (1,),
    "DFT": (1, 2),
    "MelWeightMatrix": (0, 1),
    "STFT": (1, 3),
    "Upsample": (1,),
    "Dropout": (1, 2),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
REFUSED = {
    "nonzero_example": "must not depend on an input's data",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "that overhang",
}
# Their answers are NumPy's random numbers.
RANDOM = {f"training_dropout{kind}" for kind in ("", "_mask", "_default", "_default_mask")}
# Where the answer is exactly 0, these expect the rounding error of NumPy's float32 FFT, 1.9e-7.
INEXACT = {"dft_inverse", "dft_inverse_opset19"}
# There are at least this many cases. The operators Tan, Atan and LRN add a few.
IN_SCOPE = 1397


def has_our_dtype(value):
    try:
        return bool(model_file.dtype_of(value.type.tensor_type.elem_type))
    except nnc.Error:
        return False


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = collect_testcases()
    return {
        case.name.removeprefix("test_"): case
        for case in every
        if all(node.op_type in OPERATORS and not node.domain for node in case.model.graph.node)
        and all(map(has_our_dtype, (*case.model.graph.input, *case.model.graph.output)))
    }


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def arguments_of(graph):
    """The names whose values reach one of `ARGUMENTS`."""
    names = set()
    for node in reversed(graph.node):
        if names.intersection(node.output) and node.op_type not in ("Shape", "Size"):
            names.update(node.input[: 1 if node.op_type == "CastLike" else None])
        positions = ARGUMENTS.get(node.op_type, ())
        names.update(name for position, name in enumerate(node.input) if position in positions)
    return names


def load(case, folder, named=False):
    """The case's graph with its arguments as constants, and the rest of its inputs.

    If `named`, the sizes of their first axes are left open.
    """
    model, ((inputs, _),) = onnx.ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    feed = {v.name: as_array(array) for v, array in zip(model.graph.input, inputs, strict=True)}
    for name in sorted(arguments_of(model.graph) & feed.keys()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    for value in model.graph.input if named else ():
        for size in value.type.tensor_type.shape.dim[:1]:
            if value.name in feed and size.dim_value > 1 and feed[value.name].ndim > 1:
                size.dim_param = f"n{size.dim_value}"
    onnx.save(model, folder / "model.onnx")
    return nnc.load(folder / "model.onnx"), feed


def check(case, graph, feed, target):
    plan = target.compile(graph)
    results = plan.run({name: target.tensor(array) for name, array in feed.items()})
    for result, wanted in zip(results.values(), case.data_sets[0][1], strict=True):
        found, expected = read(result), as_array(wanted)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(found, expected)
            continue
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if expected.dtype == nnc.DType.BFLOAT16 else case.rtol
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)


def failures(chosen, attempt):
    """Generating the cases takes seconds, so one test runs many, and reports on all."""
    found = []
    for name, case in chosen.items():
        try:
            attempt(case)
        except Exception as error:
            found.append(f"{name}: {error!r:.300}")
    return found


def answered():
    return {
        name: case for name, case in cases().items() if name not in {*REFUSED, *RANDOM, *INEXACT}
    }


@pytest.mark.large
@pytest.mark.native
@pytest.mark.one_isa
def test_every_case_is_answered_or_refused(tmp_path, target):
    assert len(cases()) >= IN_SCOPE
    for name, reason in REFUSED.items():
        with pytest.raises(nnc.Error, match=reason):
            load(cases()[name], tmp_path)
    for name in RANDOM:
        graph, feed = load(cases()[name], tmp_path)
        (x,), y = feed.values(), target.compile(graph).run({"x": target.tensor(feed["x"])})["y"]
        ratio, kept = cases()[name].data_sets[0][0][1], read(y) != 0
        assert 0 < kept.sum() < x.size
        np.testing.assert_allclose(read(y)[kept], x[kept] / (1 - ratio), rtol=1e-6)
    assert not failures(answered(), lambda case: check(case, *load(case, tmp_path), target))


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
    assert command in commands(load(cases()[name], tmp_path)[0])


def test_with_a_named_size_after_conversion(tmp_path):
    def attempt(case):
        graph, feed = load(case, tmp_path, named=True)
        graph.save(tmp_path / "model.yaml")
        check(case, nnc.load(tmp_path / "model.yaml"), feed, REFERENCE)

    # The expansions only repeat the same few operators at length.
    chosen = {name: case for name, case in answered().items() if "_expanded" not in name}
    assert not failures(chosen, attempt)

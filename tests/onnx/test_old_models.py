"""Opsets 7 to 10, and dimensions that an exporter did not really name."""

import numpy as np
import pytest

import nnc
from tests.onnx.models import check, check_node, noise, write_node

STATISTICS = {name: abs(noise(2, 3, 4, seed=ord(name))) for name in "GBMV"}


@pytest.mark.parametrize(
    ("opset", "node", "inputs"),
    [
        (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)", {}),
        (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 3.0]>(x)', {}),
        (9, 'y = Upsample<mode="linear">(x, S)', {"S": np.float32([1, 1, 1.7, 2])}),
        (10, "y = Resize(x, S)", {"S": np.float32([1, 1, 1.7, 0.6])}),
        (10, 'y = Resize<mode="linear">(x, S)', {"S": np.float32([1, 1, 2, 0.6])}),
        (7, "y = BatchNormalization<spatial=0>(x, G, B, M, V)", STATISTICS),
        (7, "y = Dropout<ratio=0.3>(x)", {}),
        (7, "y = Slice<starts=[1], ends=[-1], axes=[3]>(x)", {}),
        (9, "y = Scatter<axis=3>(x, I, u)", {"I": [[[[3, 0]]]], "u": noise(1, 1, 1, 2)}),
        (9, "y = OneHot(i, D, V)", {"i": [2, 0, 5], "D": 3, "V": np.float32([1, 4])}),
    ],
)
def test_old_opsets(opset, node, inputs, tmp_path):
    check_node(tmp_path, node, opset, {"x": "n, 2, 3, 4"}, x=noise(2, 2, 3, 4), **inputs)


@pytest.mark.parametrize(
    ("text", "first"), [("*", "times"), ("dynamic", "dynamic"), ("Unk", "Unk"), ("?", "x_0")]
)
def test_a_placeholder_stands_for_sizes_that_differ(text, first, tmp_path):
    named = {"x": f'"{text}", "{text}", 4', "z": f'"{text}", 4, "{text}"'}
    path, feed = write_node(
        tmp_path, "y = MatMul(x, z)", 17, named, x=noise(2, 3, 4), z=noise(2, 4, 5)
    )
    graph = check(path, feed, feed | {"z": noise(1, 4, 2)})
    assert list(map(str, graph["x"].shape)) == [first, "x_1", "4"]


def test_a_name_for_both_the_batch_and_the_pixels_is_a_placeholder(tmp_path):
    check_node(tmp_path, "y = Relu(x)", named={"x": "N, 3, N, N"}, x=noise(2, 3, 4, 5))


def test_real_names_stay_shared(tmp_path):
    named = {"x": "batch, n, n", "z": "batch, n, dynamic"}
    path, feed = write_node(
        tmp_path, "y = MatMul(x, z)", 17, named, x=noise(2, 3, 3), z=noise(1, 3, 5)
    )
    graph = nnc.load(path)
    assert list(map(str, graph["y"].shape)) == ["batch", "n", "dynamic"]
    with pytest.raises(nnc.ShapeError, match="batch"):
        graph.compile().run(feed)

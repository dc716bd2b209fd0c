"""Operators on signals, grids and regions, where ONNX's node tests leave cases out."""

import numpy as np
import pytest

import nnc
from tests.onnx.models import assert_close, check, check_node, noise, write_node


def run(path, feed):
    return nnc.load(path).compile().run(feed)["y"].numpy()


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "spatial"), [("nearest", (5, 4)), ("cubic", (5, 4)), ("linear", (3, 2, 4))]
)
def test_grid_sample(mode, spatial, padding, corners, tmp_path):
    node = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g)'
    named = {"x": ", ".join(["n", "2", *"dhw"[: len(spatial)]])}
    grid = 1.5 * noise(2, *[4] * len(spatial), len(spatial))
    check_node(tmp_path, node, 20, named, x=noise(2, 2, *spatial), g=grid)


@pytest.mark.parametrize("corners", [0, 1])
def test_a_spatial_transformer_of_named_sizes(corners, tmp_path):
    node = f"""y = GridSample<align_corners={corners}>(x, g)
        s = Shape(x) g = AffineGrid<align_corners={corners}>(t, s)"""
    inputs = {"x": noise(2, 3, 5, 4), "t": noise(2, 2, 3)}
    path, feed = write_node(tmp_path, node, 20, {"x": "n, 3, h, w", "t": "n, 2, 3"}, **inputs)
    check(path, feed, feed | {"x": noise(2, 3, 2, 7)})


BOXES = np.float32([[1, 2, 9, 7], [-4, -3, 5, 30], [3, 3, 3, 8], [6, 5, 2, 1], [0.5, 1.5, 2.5, 4]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(
    ("opset", "rule"), [(10, ""), (16, "half_pixel"), (16, "output_half_pixel")]
)
def test_roi_align(opset, rule, ratio, mode, tmp_path):
    options = f'mode="{mode}", output_height=2, output_width=3, sampling_ratio={ratio}'
    options += f', coordinate_transformation_mode="{rule}"' * bool(rule)
    inputs = {"x": noise(2, 70, 6, 7), "r": BOXES, "b": [0, 1, 1, 0, 1]}
    node, named = f"y = RoiAlign<{options}, spatial_scale=0.75>(x, r, b)", {"r": "k, 4", "b": "k"}
    path, feed = write_node(tmp_path, node, opset, named, **inputs)
    check(path, feed, feed | {"r": BOXES[:0], "b": feed["b"][:0]})


@pytest.mark.parametrize("scale", [1.0, 0.7])
def test_max_roi_pool(scale, tmp_path):
    rois = np.column_stack([np.float32([0, 1, 1, 0, 1]), BOXES])
    node = f"y = MaxRoiPool<pooled_shape=[3, 2], spatial_scale={scale}>(x, r)"
    check_node(tmp_path, node, x=noise(2, 3, 6, 7), r=rois)


def test_deform_conv(tmp_path):
    options = "group=2, offset_group=3, strides=[2, 1], dilations=[1, 2], pads=[1, 2, 1, 2]"
    inputs = {"x": noise(2, 6, 5, 4), "W": noise(4, 3, 3, 2), "B": noise(4)}
    inputs |= {"o": noise(2, 36, 3, 6), "m": noise(2, 18, 3, 6)}
    named = {"x": "n, 6, h, w", "o": "n, 36, p, q", "m": "n, 18, p, q"}
    graph = check_node(tmp_path, f"y = DeformConv<{options}>(x, W, o, B, m)", 19, named, **inputs)
    gradients = graph.backward(graph["y"], [graph[name] for name in inputs])
    feed = {name: inputs[name] for name in "xom"}
    found = graph.compile(outputs=gradients).run(feed)
    assert all(found[each.name].numpy().any() for each in gradients)


@pytest.mark.parametrize("length", [1, 20, 400, 1021, 4096, 44100])
def test_the_dft_of_a_named_length_is_rounded_once(length, tmp_path):
    x = noise(2, length, 1)
    path, feed = write_node(tmp_path, "y = DFT<onesided=1>(x)", 20, {"x": "b, n, 1"}, x=x)
    expected = np.fft.rfft(x[..., 0].astype(float))
    np.testing.assert_allclose(
        run(path, feed), np.stack([expected.real, expected.imag], -1), 1e-7, 1e-10
    )


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("y = STFT(x, STEP, W, L)", {"x": noise(2, 50), "W": noise(16), "L": 16}),
        ("y = STFT<onesided=0>(x, STEP, , L)", {"x": noise(2, 50, 1), "L": 8}),
        ("y = STFT(x, STEP, w) w = HannWindow(L)", {"x": noise(1, 50, 1), "L": 16}),
    ],
)
def test_stft(node, inputs, tmp_path):
    named = {"x": ", ".join(["b", "n", "1"][: inputs["x"].ndim])}
    path, feed = write_node(tmp_path, node, 17, named, STEP=5, **inputs)
    graph = check(path, feed, {"x": feed["x"][:, :16]})
    assert not any(graph[name].trainable for name in graph.parameters)
    with pytest.raises(nnc.ShapeError):
        graph.compile().run({"x": feed["x"][:, :7]})


def test_the_gradient_of_a_spectrogram_adds_up_overlapping_frames(tmp_path):
    x, window, weights = noise(1, 12, 2), noise(4), noise(1, 5, 4, 2)
    node = "y = STFT<onesided=0>(x, STEP, W)"
    graph = nnc.load(write_node(tmp_path, node, x=x, STEP=2, W=window)[0])
    (gradient,) = graph.backward((graph["y"] * weights).sum(), [graph["x"]])
    expected = np.zeros(12, complex)
    for frame, spectrum in enumerate(weights[0] @ [1, 1j]):
        expected[2 * frame :][:4] += 4 * np.fft.ifft(spectrum) * window
    found = graph.compile(outputs=[gradient]).run({"x": x})[gradient.name].numpy()
    assert_close(found[0], np.float32([expected.real, expected.imag]).T)


@pytest.mark.parametrize(("bins", "length", "rate"), [(80, 400, 16000), (40, 1024, 22050)])
def test_mel_weight_matrix(bins, length, rate, tmp_path):
    edges = {"low": np.float32(20), "high": np.float32(7600)}
    check_node(
        tmp_path, "y = MelWeightMatrix(B, L, R, low, high)", B=bins, L=length, R=rate, **edges
    )

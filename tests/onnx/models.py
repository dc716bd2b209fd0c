"""Writes models from ONNX's text form, and checks them against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import nnc


def write(folder, text, opset=17, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "vendor": 1]> model '
    model = onnx.parser.parse_model(header + text)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def peer(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    error = np.linalg.norm(found[finite] - expected[finite])
    assert error <= 1e-5 * np.linalg.norm(expected[finite])


def check(path, *feeds):
    """The model's graph, once it and its conversion have agreed with the peer on each feed."""
    graph, session = nnc.load(path), peer(path)
    graph.save(path.with_suffix(".yaml"))
    plans = [graph.compile(), nnc.load(path.with_suffix(".yaml")).compile(optimize=False)]
    for feed in feeds:
        expected = session.run(None, feed)
        for plan in plans:
            for found, wanted in zip(plan.run(feed).values(), expected, strict=True):
                assert_close(found.numpy(), wanted)
    return graph


def commands(graph):
    """The names of the nodes that are no views."""
    return [node.operation.name for node in graph.nodes if isinstance(node.operation, nnc.Command)]

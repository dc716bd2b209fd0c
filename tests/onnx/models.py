"""Writes models from ONNX's text form, and checks them against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import nnc


def write(folder, text, opset=17, **initializers):
    domains = f'"": {opset}, "vendor": 1' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    header = f"<ir_version: 10, opset_import: [{domains}]> model "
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


def write_node(folder, node, opset=17, named=(), **inputs):
    """Writes one node. An input that it spells in capitals is an initializer, and the rest a feed.

    `named` maps inputs to their declared sizes. Outputs in capitals are int32, the others float.
    """
    feed = {name: np.asarray(x) for name, x in inputs.items() if not name.isupper()}
    stored = {name: x for name, x in inputs.items() if name.isupper()}

    def declared(name, x):
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        sizes = dict(named).get(name, ", ".join(map(str, x.shape)))
        return f"{onnx.TensorProto.DataType.Name(code).lower()}{f'[{sizes}]' * bool(sizes)} {name}"

    results = filter(None, map(str.strip, node.partition("=")[0].split(",")))
    outputs = ", ".join(f"{'int32' if name.isupper() else 'float'}[] {name}" for name in results)
    signature = ", ".join(declared(name, x) for name, x in feed.items())
    return write(folder, f"({signature}) => ({outputs}) {{ {node} }}", opset, **stored), feed


def check_node(folder, node, opset=17, named=(), **inputs):
    return check(*write_node(folder, node, opset, named, **inputs))

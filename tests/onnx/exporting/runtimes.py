"""Runs an exported model in ONNX Runtime and in nnc."""

import numpy as np
import onnx
import onnxruntime

import nnc


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def exported(graph, path):
    """Saves a graph, checks the file, and returns a session for it."""
    graph.save(path)
    onnx.checker.check_model(str(path), full_check=True)
    return session_of(path)


def run(session, feed):
    names = [output.name for output in session.get_outputs()]
    feed = {name: np.array(array, order="C") for name, array in feed.items()}
    return dict(zip(names, session.run(None, feed), strict=True))


def check(graph, path, *feeds, tolerance=1e-5):
    """Both runtimes must give the graph's outputs. Returns the graph that the file gives."""
    session, again = exported(graph, path), nnc.load(path)
    plan, second = graph.compile(), again.compile()
    for feed in feeds:
        expected = plan.run(feed)
        for found in (run(session, feed), second.run(feed)):
            assert list(found) == list(expected)
            for name, y in expected.items():
                np.testing.assert_allclose(
                    np.asarray(found[name]),
                    y.numpy(),
                    tolerance,
                    tolerance,
                    err_msg=name,
                    strict=True,
                )
    return again


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def commands(graph):
    return [node.operation.name for node in graph.nodes if not node.operation.is_view]

"""Weights that are large enough to be read past protobuf, straight into their tensors."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnc
from tests.onnx.models import noise
from tests.promises.process import run_python

WEIGHTS = {"first": noise(200, 300), "bias": noise(300), "second": noise(300, 10)}


def model_of(nodes, initializers, inputs=(), dtype=onnx.TensorProto.FLOAT):
    output = helper.make_tensor_value_info("y", dtype, None)
    graph = helper.make_graph(nodes, "model", inputs, [output], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def network(weights=WEIGHTS):
    nodes = [
        helper.make_node("Gemm", ["x", "first", "bias"], ["h"]),
        helper.make_node("MatMul", ["h", "second"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", len(weights["first"])])
    return model_of(nodes, [numpy_helper.from_array(a, name) for name, a in weights.items()], [x])


def assert_holds(graph, weights):
    for name, expected in weights.items():
        np.testing.assert_array_equal(graph.parameters[name], expected)


@pytest.mark.parametrize("is_external", [False, True])
def test_overwriting_the_files_changes_no_loaded_graph(is_external, tmp_path):
    onnx.save(network(), path := tmp_path / "m.onnx", save_as_external_data=is_external)
    graph = nnc.load(path)
    for file in tmp_path.iterdir():
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    plan = graph.compile()
    found = plan.run({"x": np.eye(200, dtype=np.float32)})["y"]
    expected = (WEIGHTS["first"] + WEIGHTS["bias"]) @ WEIGHTS["second"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert_holds(graph, WEIGHTS)


def test_a_file_for_each_tensor(tmp_path):
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    onnx.save(network(), path := tmp_path / "m.onnx", **options)
    assert_holds(nnc.load(path), WEIGHTS)


def test_a_graph_that_is_written_in_two_parts(tmp_path):
    """Protobuf merges them, as it does for any field that comes twice."""
    model, rest = network(), onnx.ModelProto()
    rest.graph.initializer.append(model.graph.initializer.pop())
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString() + rest.SerializeToString())
    assert_holds(nnc.load(path), WEIGHTS)


@pytest.mark.parametrize("dtype", list(nnc.DType))
@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("size", [0, 5, 70_000])
def test_every_dtype_in_both_encodings(dtype, is_raw, size, tmp_path):
    values = (np.arange(size) % 100 - (0 if dtype == "uint8" else 3)).astype(dtype.numpy)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    stored = helper.make_tensor("w", code, [size], values, raw=is_raw)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=stored),
        helper.make_node("Concat", ["w", "c"], ["y"], axis=0),
    ]
    onnx.save(model_of(nodes, [stored], dtype=code), path := tmp_path / "m.onnx")
    assert nnc.load(path).compile().run()["y"].numpy().tobytes() == 2 * values.tobytes()


def test_data_of_the_wrong_length_is_an_error(tmp_path):
    model = network()
    model.graph.initializer[0].raw_data += bytes(4)
    onnx.save(model, path := tmp_path / "m.onnx")
    with pytest.raises(
        nnc.FileError, match="'first': its shape needs 240000 bytes, but its length"
    ):
        nnc.load(path)


def test_a_download_that_stopped_within_a_weight_is_an_error(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(network().SerializeToString()[:100_000])
    with pytest.raises(nnc.FileError, match="cannot read it as an ONNX model: it is cut short"):
        nnc.load(path)


def test_replacements_are_copied(tmp_path):
    onnx.save(network(), path := tmp_path / "m.onnx")
    graph = nnc.load(path, weights={"first": (mine := np.ones((200, 300), np.float32))})
    mine[:] = 2
    assert_holds(graph, WEIGHTS | {"first": np.ones((200, 300))})


def test_the_process_holds_the_weights_once_and_never_imports_onnx(tmp_path):
    names = [f"w{i}" for i in range(32)]
    values = ["x", *(f"h{i}" for i in range(31)), "y"]
    nodes = [
        helper.make_node("MatMul", [x, w], [y])
        for x, w, y in zip(values, names, values[1:], strict=False)
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 768])
    initializers = [numpy_helper.from_array(noise(768, 768) / 30, name) for name in names]
    onnx.save(model_of(nodes, initializers, [x]), large := tmp_path / "large.onnx")
    onnx.save(network(), small := tmp_path / "small.onnx")
    printed = run_python(f"""
        import sys, numpy as np, nnc

        def memory(field):
            with open("/proc/self/status") as lines:
                return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

        nnc.load({str(small)!r}).compile().run({{"x": np.ones((40, 200), "f")}})
        before = memory("VmRSS")
        graph = nnc.load({str(large)!r})
        plans = graph.compile(), graph.compile()
        for plan in plans:
            plan.run({{"x": np.ones((40, 768), "f")}})
        peak = memory("VmHWM")
        graph.save({str(tmp_path / "saved.yaml")!r})
        assert "onnx" not in sys.modules and "ml_dtypes" not in sys.modules
        print(peak - before, memory("VmRSS") - before)
    """)
    assert max(map(int, printed.split())) < 1.25 * 32 * 768 * 768 * 4

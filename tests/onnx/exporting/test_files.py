"""The files that an export writes, and its refusals."""

import tracemalloc

import numpy as np
import onnx
import pytest

import nnc
from nnc import cmd
from nnc.cli import main
from nnc.formats.onnx.export import model_writer
from nnc.ir.bodies import add_cond
from tests.onnx.exporting.runtimes import check, run, session_of

pytestmark = pytest.mark.one_isa
FEED = {"x": np.ones((2, 100), np.float32)}


def layers(count=3, seed=0):
    graph, rng = nnc.Graph(), np.random.default_rng(seed)
    y = graph.input("x", ["n", 100])
    for index in range(count):
        w = graph.parameter(f"w{index}", rng.standard_normal((100, 100), np.float32) / 10)
        y = cmd.gemm()(y, w, graph.parameter(f"b{index}", np.ones(100, np.float32)))
    graph.output("y", y)
    return graph


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_data_is_external_only_past_the_limit(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    layers().save(path)
    monkeypatch.setattr(model_writer, "LARGEST_FILE_BYTES", path.stat().st_size)
    check(layers(), path, FEED)
    assert names(tmp_path) == ["model.onnx"]
    monkeypatch.setattr(model_writer, "LARGEST_FILE_BYTES", path.stat().st_size - 1)
    check(layers(), path, FEED)
    assert names(tmp_path) == ["model.onnx", "model.onnx.data"]
    stored = onnx.load(path, load_external_data=False).graph.initializer
    assert [each.name for each in stored if each.external_data] == ["w0", "w1", "w2"]


@pytest.mark.parametrize("limit", [1, 2**31])
def test_failure_leaves_the_old_model(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(model_writer, "LARGEST_FILE_BYTES", limit)
    layers().save(tmp_path / "model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def write_half(file, pieces):
        file.write(b"half")
        if any(not isinstance(piece, bytes) for piece in pieces):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(model_writer, "_write", write_half)
    with pytest.raises(nnc.Error, match=r"model\.onnx: cannot write it: No space"):
        layers(seed=1).save(tmp_path / "model.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_weights_are_not_copied(tmp_path):
    layers().save(tmp_path / "model.onnx")  # imports the exporter
    graph = nnc.Graph()
    graph.output("y", graph.input("x", [1]) * graph.parameter("w", np.ones(2**20, np.float32)))
    tracemalloc.start()
    try:
        graph.save(tmp_path / "model.onnx")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_one_refusal_lists_everything(tmp_path):
    graph = layers(1)
    (dw,) = graph.backward("y", "w0")
    graph.output("new", graph.add(cmd.sgd(0.1), [dw, "w0"], out="step"))
    summed = add_cond(graph, dw[0, 0] > 0, lambda _: [cmd.comm_allreduce()(dw)], lambda _: [dw])
    graph.output("summed", summed[0])
    with pytest.raises(nnc.Error, match="these have no ONNX form") as caught:
        graph.save(tmp_path / "model.onnx")
    for part in ("gemm backward, at ", "sgd, at 'step'", "comm_allreduce, at "):
        assert part in str(caught.value)
    assert not names(tmp_path)


def test_what_no_output_needs_is_left_out(tmp_path):
    graph = layers(1)
    graph.backward("y", "w0")
    check(graph, tmp_path / "MODEL.ONNX", FEED)


def test_graph_without_outputs(tmp_path):
    with pytest.raises(nnc.Error, match="needs an output"):
        nnc.Graph().save(tmp_path / "model.onnx")


def test_command_line(tmp_path):
    (graph := layers()).save(tmp_path / "model.yaml")
    assert not main(["convert", str(tmp_path / "model.yaml"), str(tmp_path / "model.onnx")])
    found = run(session_of(tmp_path / "model.onnx"), FEED)["y"]
    np.testing.assert_allclose(found, graph.compile().run(FEED)["y"].numpy(), atol=1e-5)

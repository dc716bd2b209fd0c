"""What a model's file holds, what is refused, and the command line."""

import random
import shutil

import numpy as np
import onnx
import pytest

import nnc
from nnc.cli import main
from tests.onnx.models import check, noise, write
from tests.promises.process import run_python

LINEAR = "(float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w) y = Add(p, b) }"
WEIGHTS = {"w": noise(4, 3), "b": noise(3)}


def error_of(path):
    with pytest.raises(nnc.FileError) as caught:
        nnc.load(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def test_one_message_lists_all_that_is_unsupported(tmp_path):
    text = """(float[2, 4] x, int64[2] shape, complex64[2] small) => (float[] y) {
        a = ImageDecoder(x)
        b = vendor.Special(a)
        c = Relu<leak=1>(b)
        d = Squeeze(c, shape)
        e = Cast<to=8>(d)
        f = ImageDecoder(e)
        g, h, i = BatchNormalization<spatial=0>(f, x, x, x, x)
        y = Add(g, nowhere)
    }"""
    assert error_of(write(tmp_path, text)).splitlines()[1:] == [
        "  dtype complex64 is not supported (input 'small')",
        "  operator ImageDecoder is not supported (node 'a', node 'f')",
        "  operator vendor.Special is not supported (node 'b')",
        "  Relu: attribute leak is not supported (node 'c')",
        "  Squeeze: axes must not depend on an input's data (node 'd')",
        "  Cast: dtype string is not supported (node 'e')",
        "  BatchNormalization: attribute spatial is not supported (node 'g')",
        "  Add: nothing before it makes its input 'nowhere' (node 'y')",
    ]


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Add<broadcast=1, axis=0>(x, x)", 6, "attribute axis, broadcast is not supported"),
        ("y = Reshape<shape=[4]>(x)", 4, "Reshape is not supported at opset 4"),
        ("y = Gelu(x)", 17, "Gelu is not supported at opset 17"),
        ("y = Relu(x)", 99, "opset 99 is newer"),
        ("y = Relu(x, x)", 17, "cannot take 2 inputs"),
        ("y = Concat(x, x)", 17, "attribute axis is required"),
        ("y = Softmax<axis=1.5>(x)", 17, "attribute axis must be int"),
        ("y = Relu(x) y = Relu(x)", 17, "given twice"),
        ("z = Relu(x)", 17, "no node makes it"),
        ("y = MatMul(x, x)", 17, "inner sizes"),
    ],
)
def test_diagnostics(body, opset, message, tmp_path):
    assert message in error_of(
        write(tmp_path, f"(float[1, 4] x) => (float[] y) {{ {body} }}", opset)
    )


def test_an_old_opset_keeps_its_meaning(tmp_path):
    text = """(float[n, 3, 4] x) => (float[] y) {
        a = Softmax(x) b = Slice<starts=[1], ends=[3], axes=[2]>(a) y = Unsqueeze<axes=[0]>(b) }"""
    check(write(tmp_path, text, opset=9), {"x": noise(2, 3, 4)})


def test_float_initializers_are_parameters(tmp_path):
    text = """(float[n, 4] x) => (float[] y, float[] z) {
        t = Transpose(w) u = Gather(t, rows) v = Mul(u, gain) y = Gemm<transB=1>(x, v)
        z = Identity(y) }"""
    stored = {"w": noise(4, 3), "rows": [2, 0], "gain": np.float32(2), "unused": noise(2)}
    feed = {"x": noise(5, 4)}
    graph = check(write(tmp_path, text, **stored), feed)
    assert (list(graph.parameters), list(graph.constants)) == (["w", "gain"], ["rows"])
    graph.assign("gain", 0)
    assert not graph.compile().run(feed)["z"].numpy().any()
    replaced = nnc.load(tmp_path / "model.onnx", weights={"gain": np.float32(0)})
    assert not replaced.compile().run(feed)["y"].numpy().any()


def test_literals_that_pytorch_stores_as_initializers_are_constants(tmp_path):
    text = "(float[2, 2] x) => (float[] y) { a = Mul(x, gain) b = Mul(a, half) y = Add(b, mask) }"
    mask = np.array([[0, -np.inf], [0, 0]], np.float32)
    path = write(tmp_path, text, gain=np.float32(2), half=np.float32(0.5), mask=mask)
    model = onnx.load(path)
    mark = model.graph.value_info.add(name="gain").metadata_props.add()
    mark.key, mark.value = "pkg.torch.export.graph_signature.InputSpec.kind", "PARAMETER"
    onnx.save(model, path)
    graph = nnc.load(path)
    assert (list(graph.parameters), list(graph.constants)) == (["gain"], ["half", "mask"])


def test_damage_is_an_error(tmp_path):
    path = write(tmp_path, LINEAR, **WEIGHTS)
    whole, chance = path.read_bytes(), random.Random(0)
    for length in range(0, len(whole) - 20, 7):
        path.write_bytes(whole[:length])
        error_of(path)
    refused = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            nnc.load(path).compile()
        except nnc.Error:
            refused += 1
    assert refused > 100
    assert "No such file" in error_of(tmp_path / "absent.onnx")


@pytest.fixture
def split(tmp_path):
    """A model with its weights in a file beside it."""
    (folder := tmp_path / "inside").mkdir()
    path = write(folder, LINEAR, **WEIGHTS)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def point_to(path, **fields):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = fields.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_data(split):
    check(split, {"x": noise(2, 4)})


def test_external_data_in_a_hubs_cache(split, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "1f"), ("data", "2e")):
        (snapshot / name).symlink_to(split.with_name(name).rename(split.with_name(blob)))
    found = nnc.load(snapshot / "model.onnx").parameters["w"].numpy()
    np.testing.assert_array_equal(found, WEIGHTS["w"])


@pytest.mark.parametrize("location", ["../data", "{outside}/data", "link", "up/data"])
def test_external_data_stays_inside_the_folder(location, split, tmp_path):
    shutil.copy(split.with_name("data"), tmp_path)
    split.with_name("link").symlink_to(tmp_path / "data")
    split.with_name("up").symlink_to(tmp_path)
    point_to(split, location=location.format(outside=tmp_path))
    assert "outside the model's folder" in error_of(split)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "gone"}, "'gone' is missing"),
        ({"location": "."}, "is missing"),
        ({"offset": "40"}, "lacks 48 bytes at offset 40"),
        ({"offset": "-4"}, "lacks 48 bytes"),
        ({"length": "8"}, "needs 48 bytes"),
        ({"offset": "x"}, "cannot read tensor 'w'"),
    ],
)
def test_damaged_external_data(fields, message, split):
    point_to(split, **fields)
    assert message in error_of(split)


@pytest.mark.parametrize("name", ["model.onnx", "data"])
def test_a_git_lfs_pointer_is_never_read_as_weights(name, split):
    split.with_name(name).write_text(f"version https://git-lfs.github.com/spec/v1\noid {'0' * 71}")
    with pytest.raises(nnc.FileError, match=f"{name}: this is a Git LFS pointer"):
        nnc.load(split)


def test_the_command_line(split, tmp_path, capsys):
    x, converted = noise(2, 4), tmp_path / "converted.yaml"
    np.save(tmp_path / "x.npy", x)
    assert main(["check", str(split)]) == 0
    assert "float32[n, 3]" in capsys.readouterr().out
    assert main(["convert", str(split), str(converted)]) == 0
    assert "- {cmd: gemm, in: [x, w, b], out: y}" in converted.read_text()
    for path in (split, converted):
        assert main(["run", str(path), f"--input=x={tmp_path}/x.npy", f"--output={path}.npz"]) == 0
        with np.load(f"{path}.npz") as results:
            np.testing.assert_allclose(results["y"], x @ WEIGHTS["w"] + WEIGHTS["b"], atol=1e-5)

    printed = run_python(f"""
        import sys
        sys.modules["onnx"] = None
        import nnc

        print(nnc.load({str(converted)!r}).compile().run({{"x": nnc.zeros((7, 4))}})["y"].shape)
        try:
            nnc.load({str(split)!r})
        except nnc.FileError as error:
            print(error)
    """)
    assert printed.startswith("(7, 3)")
    assert printed.endswith("pip install onnx")

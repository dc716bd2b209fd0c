import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_edges(tmp_path):
    graph, image, out = EXAMPLES / "edges.yaml", EXAMPLES / "square.npy", tmp_path / "out.npz"
    assert main(["run", str(graph), "--input", f"image={image}", "--output", str(out)]) == 0
    with np.load(out) as results:
        assert results["edges"][2].tolist() == [0, 4, 4, 0, 0, -4, -4, 0]
        assert results["strength"].tolist() == [0, 16, 16, 0, 0, 16, 16, 0]


def test_the_digits_demo_reads_held_out_digits(tmp_path):
    held, out = EXAMPLES / "digits" / "test.npz", tmp_path / "out.npz"
    assert main(["train", str(EXAMPLES / "digits.yaml"), "--output", str(tmp_path)]) == 0
    assert main(["run", str(tmp_path / "model.yaml"), f"--input={held}", f"--output={out}"]) == 0
    with np.load(out) as results, np.load(held) as digits:
        assert np.mean(results["digit"] == digits["label"]) >= 0.97


def test_the_3d_example_finds_the_balls(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["segment_3d.py", "--epochs=2", f"--output={tmp_path}"])
    runpy.run_path(str(EXAMPLES / "segment_3d.py"), run_name="__main__")
    network, threshold = (line.split()[-1] for line in capsys.readouterr().out.splitlines()[-2:])
    assert float(network) > 0.7 > 0.3 > float(threshold)


def test_the_gpt_learns_a_text_and_continues_it(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_bytes("\ufeff".encode() + "déjà vu\r\n".encode() * 20)
    monkeypatch.setattr(
        sys, "argv", ["gpt.py", str(text), "--steps=25", "--batch-size=1", "--length=15"]
    )
    runpy.run_path(str(EXAMPLES / "gpt.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("\ndéjà vu\ndéjà vu\n\n")


def test_the_gpt_is_a_graph_of_any_batch_and_length(tmp_path):
    model, g = runpy.run_path(str(EXAMPLES / "gpt.py"))["GPT"](7, 8, 16, 2, 2), nnc.Graph()
    g.output("loss", model.loss(g.input("windows", ("batch", "time"), "int64")))
    g.save(tmp_path / "gpt.yaml")
    loaded, windows = nnc.load(tmp_path / "gpt.yaml"), nnc.random.integers(7, size=(3, 6))
    assert list(loaded.parameters) == list(model.state_dict())
    assert loaded(windows).item() == pytest.approx(model.loss(windows).item(), rel=1e-5)


def test_the_resnet_module_compiles_to_the_steps_of_the_graph_file(monkeypatch):
    net, steps = runpy.run_path(str(EXAMPLES / "resnet.py"))["ResNet18"]().eval(), []
    g, run = nnc.Graph(), nnc.Plan.run
    g.output("logits", net(g.input("image", ("batch", 3, "height", "width"))))

    def noting_steps(plan, feed):
        outputs, executable = run(plan, feed), plan.executor.latest
        steps.append((executable.arena_bytes, [p.subprogram for p in executable.program.parts]))
        return outputs

    monkeypatch.setattr(nnc.Plan, "run", noting_steps)
    image = nnc.random.normal(size=(2, 3, 96, 80))
    expected = nnc.load(EXAMPLES / "resnet18.yaml", weights=net.state_dict())(image).tolist()
    assert g(image).tolist() == nnc.compile(net)(image).tolist() == expected
    assert steps == [steps[0]] * 3


@pytest.fixture(scope="module")
def classify():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("PIL")
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / "classify.py")))


def downloaded(download, *arguments):
    try:
        return download(*arguments)
    except OSError as error:
        pytest.skip(f"the download is unavailable: {error}")


def torch_resnet(weights, x):
    """Any ResNet, with its depth and its kind of block read from the names of the weights."""
    from torch.nn import functional

    def conv_bn(x, conv, bn, stride=1):
        w = weights[f"{conv}.weight"]
        x = functional.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{bn}.{part}"] for part in parts))

    x = functional.max_pool2d(conv_bn(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    depth = 3 if "layer1.0.conv3.weight" in weights else 2
    for block in sorted({name.split(".conv")[0] for name in weights if ".conv" in name}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        skip = x
        if f"{block}.downsample.0.weight" in weights:
            skip = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        for i in range(1, depth + 1):
            x = conv_bn(x, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1)
            x = (x + skip if i == depth else x).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_logits_match_pytorch(classify, model, record_property):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    weights = downloaded(classify.download_weights, model)
    graph = nnc.load(EXAMPLES / f"{model}.yaml", weights=weights)
    image = nnc.read_input(graph, "image", EXAMPLES / "china.jpg")
    expected = torch_resnet(load_file(weights), torch.from_numpy(image)).numpy()
    found = graph.compile().run({"image": image})["logits"].numpy()
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    record_property("relative_error", error)
    assert error < 1e-4


@pytest.mark.parametrize("script", ["classify.py", "resnet.py"])
def test_the_building_is_named(classify, script, monkeypatch, capsys):
    downloaded(classify.download_weights, "resnet18")
    downloaded(classify.download_labels)
    monkeypatch.setattr(sys, "argv", [script])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) == 5
    assert "palace" in printed


def test_fine_tuning_on_a_folder_of_photos(classify, tmp_path, monkeypatch, capsys):
    from PIL import Image

    weights = downloaded(classify.download_weights, "resnet18")
    for name in ("red", "blue"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").touch()
        for index in range(2):
            Image.new("RGB", (30, 20), name).save(tmp_path / name / f"{index}.PNG")
    out = tmp_path / "out"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(
        sys, "argv", ["fine_tune.py", str(tmp_path), "--epochs=1", f"--output={out}"]
    )
    runpy.run_path(str(EXAMPLES / "fine_tune.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("stand for: blue, red\n")
    before = nnc.load(EXAMPLES / "resnet18.yaml", weights=weights).parameters
    after = nnc.load(out / "model.yaml").parameters
    moved = {n.split(".")[0] for n in after if not np.array_equal(after[n], before[n])}
    assert (moved, after["fc.bias"].shape) == ({"layer3", "layer4", "fc"}, (2,))

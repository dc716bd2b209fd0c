"""Tables and pictures on the command line, in a folder other than the current one."""

import numpy as np
import pytest
from PIL import Image

import nnc
from nnc.cli import main

PICTURES = """\
nnc: 1
inputs:
  photo: {shape: [n, 1, 2, 2], image: {resize: 2, range: [0, 255], mean: 10}}
parameters: {w: {shape: [2, 4], init: zeros}}
nodes:
  - {view: reshape, shape: [n, 4], out: seen}
  - {cmd: gemm, in: [^, w], transpose_b: true, out: logits}
outputs: [seen, logits]
"""
TABLE = """\
nnc: 1
inputs:
  seen: {shape: [n, 2], columns: [größe, 2024]}
parameters: {w: {shape: [2, 2], init: zeros}}
nodes: [{cmd: gemm, in: [seen, w], out: logits}]
outputs: [seen, logits]
"""
TRAINING = """\
train:
  inputs: {label: {shape: [n], dtype: int64}}
  nodes: [{cmd: softmax_crossentropy, in: [logits, label]}]
  optimizer: {cmd: sgd, rate: 0.1}
  epochs: 5
  data: %s
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my données"
    (folder / "photos").mkdir(parents=True)
    for name, level in (("9.png", 0), ("10.png", 20)):
        Image.new("L", (8, 6), level).save(folder / "photos" / name)
    (folder / "labels.csv").write_text("file,kind\n9.png,1\n10.png,0\n")
    (folder / "t.csv").write_text("sep=;\nid;label;2024;größe\na;1;0;-1,5\nb;0;0;1,5\n", "utf-16")
    return folder


def run(graph, *inputs):
    out = graph.with_name("out.npz")
    assert main(["run", str(graph), "--output", str(out), "--input", *map(str, inputs)]) == 0
    with np.load(out) as results:
        return results["seen"].tolist(), results["logits"].argmax(1).tolist()


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(folder, capsys):
    (folder / "g.yaml").write_text(TABLE.replace("[größe, 2024]", "{except: [id, lable, größe]}"))
    assert run(folder / "g.yaml", folder / "t.csv")[0] == [[1, 0], [0, 0]]
    assert capsys.readouterr().err == (
        f"warning: {folder / 't.csv'}:2:1: input 'seen': there is no column 'lable' to leave out, "
        "and 'label' is read: is it meant?\n"
    )


@pytest.mark.parametrize("line", ["photo=@", "@", "@/9.png @/10.png", "photo=@/9.png @/10.png"])
def test_pictures_make_a_batch(folder, line):
    (folder / "g.yaml").write_text(PICTURES)
    inputs = [word.replace("@", str(folder / "photos")) for word in line.split()]
    assert run(folder / "g.yaml", *inputs)[0] == [[-10] * 4, [10] * 4]


@pytest.mark.parametrize(
    ("graph", "data", "source", "seen"),
    [
        (TABLE, "t.csv", "t.csv", [[-1.5, 0], [1.5, 0]]),
        (
            PICTURES,
            "{photo: photos, label: {file: labels.csv, from: kind}}",
            "photos",
            [[-10] * 4, [10] * 4],
        ),
    ],
    ids=["table", "pictures"],
)
def test_a_trained_model_reads_files_as_its_training_did(folder, graph, data, source, seen):
    (folder / "g.yaml").write_text(graph + TRAINING % data, "utf-8")
    assert main(["train", str(folder / "g.yaml"), "--output", str(folder / "out"), "--quiet"]) == 0
    assert run(folder / "out" / "model.yaml", folder / source) == (seen, [1, 0])


def test_saving_keeps_what_is_stated(folder):
    for text in (PICTURES, TABLE, TABLE.replace("[größe, 2024]", "{except: on}")):
        (folder / "g.yaml").write_text(text, "utf-8")
        graph = nnc.load(folder / "g.yaml")
        graph.save(folder / "saved.yaml")
        assert len(graph.preprocessing) == 1
        assert nnc.load(folder / "saved.yaml").preprocessing == graph.preprocessing


def test_a_table_alone_is_no_picture(folder, capsys):
    (folder / "g.yaml").write_text(PICTURES)
    assert main(["run", str(folder / "g.yaml"), "--input", str(folder / "t.csv")]) == 1
    assert "t.csv: say which input this is" in capsys.readouterr().err

"""The `train` section's keys for fine-tuning, on a folder of pictures, alone and on two ranks."""

import json
import runpy
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import nnc
from tests.distributed.launch import launch
from tests.training.test_ranks import assert_same_run

GRAPH = """
nnc: 1
inputs:
  image: {shape: [batch, 3, 6, 6], image: {resize: 8}}
parameters:
  conv.weight: {shape: [4, 3, 3, 3], init: kaiming}
  head.weight: {shape: [3, 4], init: xavier}
  head.bias: {shape: [3], init: 0}
nodes:
  - {cmd: convolution, in: [image, conv.weight]}
  - {cmd: tanh}
  - {cmd: reduce_mean, axis: [2, 3], keepdims: false, out: features}
  - {cmd: gemm, in: [^, head.weight, head.bias], transpose_b: true, out: logits}
outputs: [logits]
train:
  inputs:
    label: {shape: [batch], dtype: int64}
  nodes:
    - {cmd: softmax_crossentropy, in: [logits, label]}
  data: photos
  validation: 0.2
  augment: {flip: true, crop: 0.5}
  lora: {weights: conv.*, rank: 2, alpha: 4, train: head.*}
  optimizer:
    "*.bias": {cmd: sgd, rate: 0.5}
    "*": {cmd: adamw, rate: 0.1}
  schedule: {decay: linear, floor: 0.5, steps: 20}
  batch_size: 4
  epochs: 7
  accumulate: 2
  clip_norm: 1
  recompute: true
  ema: 0.5
  metrics: {activity: features}
  monitor: validation_loss
  keep_best: true
  patience: 5
"""
COLOURS = {"2 red": (200, 0, 0), "10 green": (0, 200, 0), "blé": (0, 0, 200)}


@pytest.fixture
def photos(project):
    Path("g.yaml").write_text(GRAPH)
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        Path("photos", name).mkdir(parents=True)
        Path("photos", name, "Thumbs.db").touch()
        Path("photos", name, "._0.png").touch()
        for index in range(5):
            pixels = (rng.integers(0, 50, (8, 12 + index, 3)) + colour).astype(np.uint8)
            Image.fromarray(pixels).save(Path("photos", name, f"{index}.PNG"))
    for hidden in (".git", "__MACOSX"):
        Path("photos", hidden).mkdir()


def test_a_folder_is_learnt_alike_by_one_process_and_by_two_that_resume(photos, project, cli):
    jsonschema.validate(yaml.safe_load(GRAPH), json.loads(json.dumps(nnc.schema())))
    status, printed, _ = cli("train g.yaml --output alone --plot")
    assert status == 0
    assert "validation accuracy 100.00%" in printed.splitlines()[6]
    assert Path("alone/classes.txt").read_text().splitlines() == list(COLOURS)
    model, base = nnc.load("alone/model.yaml"), nnc.load("g.yaml")
    image = nnc.read_input(model, "image", "photos/blé")
    assert model(image).argmax(1).tolist() == [2] * 5
    assert_array_equal(nnc.load_lora("alone/adapters.safetensors", base)(image), model(image))
    assert cli("convert alone/model.yaml merged.yaml --merge-lora")[0] == 0
    merged = nnc.load("merged.yaml")
    assert merged.parameters.keys() == base.parameters.keys()
    assert_allclose(merged(image), model(image), 0, 1e-5)

    project("epochs: 7", "epochs: 1")  # three batches, so it ends inside an accumulation
    assert cli("train g.yaml --output ranks")[0] == 0
    project("epochs: 1", "epochs: 7")
    assert launch(2, "-m", "nnc", "train", "g.yaml", "--output", "ranks", "--quiet") == (0, "", "")
    assert_same_run("ranks", "alone")
    project("alpha: 4", "alpha: 2")
    assert "another run" in cli("train g.yaml --output alone")[2]


def test_pictures_are_flipped_and_cropped_only_for_training(photos, project):
    project(
        "crop: 0.5", "crop: true", "  validation: 0.2", "  shuffle: false\n  validation: photos"
    )
    recipe = nnc.load_recipe("g.yaml")
    whole = np.asarray(Image.open("photos/2 red/0.PNG"), np.float32).transpose(2, 0, 1) / 255
    crops = {
        (top, left, step): whole[:, top : top + 6, left : left + 6][..., ::step]
        for top in range(3)
        for left in range(7)
        for step in (1, -1)
    }

    def framings(batches, is_training):
        for epoch in range(1, 40):
            (image,) = next(batches.epoch(epoch, is_training)).read(slice(1))["image"]
            yield next(key for key, crop in crops.items() if np.allclose(crop, image))

    drawn = np.array(list(framings(recipe.training_batches, True)))
    assert [set(column) for column in drawn.T] == [{0, 1, 2}, set(range(7)), {1, -1}]
    assert set(framings(recipe.validation_batches, False)) == {(1, 3, 1)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weights: conv.*", "weights: cnov.*", "g.yaml:23:9: lora: no weight of a product or"),
        ("rank: 2", "rank: 0", "g.yaml:23:33: lora: rank must be at least 1"),
        ('"*.bias"', '"*.bais"', "g.yaml:25:5: optimizer: no parameter matches '*.bais'"),
        ("crop: 0.5", "crop: 224", "crop must be true, false, or a share of the area"),
        ("flip: true", "filp: true", "g.yaml:22:13: unknown key 'filp'"),
        ("activity: features", "activity: feature", "metrics: unknown symbol 'feature'"),
        ("data: photos", "data: photos/blé", "0.PNG: this picture has no class"),
        ("validation: 0.2", "validation: .", "photos: the training data has no such class"),
        (
            "[3, 4], init: xavier}\n  head.bias: {shape: [3]",
            "[2, 4], init: xavier}\n  head.bias: {shape: [2]",
            "it has 3 classes, but the model has 2",
        ),
    ],
)
def test_mistakes_are_named(photos, project, cli, old, new, message):
    project(old, new)
    status, _, errors = cli("check g.yaml")
    assert status == 1
    assert message in errors


def test_the_resnet_example_trains_its_head_and_its_last_stages(photos):
    examples = Path(__file__).parents[2] / "examples"
    weights = runpy.run_path(str(examples / "resnet.py"))["ResNet18"]().state_dict()
    arguments = {"photos": str(Path("photos").resolve()), "classes": 3}
    recipe = nnc.load_recipe(
        examples / "resnet18-photos.yaml", weights=weights, arguments=arguments
    )
    _, trainer, _ = recipe.prepare()
    written = {name for name in trainer.parameters if trainer[name].kind == "updated"}
    assert written == {n for n in trainer.parameters if n.startswith(("head", "layer3", "layer4"))}
    assert recipe.classes == list(COLOURS)

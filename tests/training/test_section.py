import math
import re
from pathlib import Path

import numpy as np
import pytest

import nnc

SCHEDULE = "{warmup: 4, decay: step, every: 5, factor: 0.5}"


def test_check_describes_the_run(cli):
    status, out, _ = cli("check g.yaml")
    assert status == 0
    assert out.splitlines()[1:] == [
        "  input  x: float32[batch, 4]",
        "  output logits: float32[batch, 3]",
        "  train  15 steps on 72 samples, with 24 held out",
    ]


def test_inference_needs_no_data(project):
    Path("data.npz").unlink()
    assert list(nnc.load("g.yaml").inputs) == ["x"]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (SCHEDULE, {1: 0.25, 4: 1, 9: 1, 10: 0.5, 15: 0.25}),
        ("{warmup: 5, decay: cosine}", {6: 1, 11: 0.5, 15: (1 + math.cos(0.9 * math.pi)) / 2}),
        ("{decay: cosine, steps: 4, floor: 0.5}", {1: 1, 3: 0.75, 15: 0.5}),
        ("{warmup: 2}", {1: 0.5, 15: 1}),
        ("", {1: 1, 15: 1}),
    ],
)
def test_schedules(project, schedule, factors):
    project(SCHEDULE, schedule)
    recipe = nnc.load_recipe("g.yaml")
    assert {step: recipe.factor(step) for step in factors} == pytest.approx(factors)


def test_the_section_may_use_blocks_and_parameters_that_the_model_drops(project):
    project(
        "train:\n",
        "blocks: {scaled: {nodes: {cmd: mul, in: [x, /gain]}}}\n"
        "train:\n  loss: total\n  parameters: {gain: {shape: [], init: 1}}\n",
        "[logits, label]}\n",
        "[logits, label]}\n    - {block: scaled, out: total}\n    - {cmd: relu, in: x}\n",
    )
    recipe = nnc.load_recipe("g.yaml")
    assert recipe.loss.name == "total"
    assert "gain" not in nnc.train(recipe, "out").model


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", "19:3: unknown key 'epoch'; did you mean 'epochs'?"),
        ("epochs: 3", "epochs: 0", "19:11: epochs must be at least 1, found 0"),
        ("size: 16", "size: all", "20:15: batch_size must be a whole number, found 'all'"),
        ("clip_norm: 1", "clip_norm: -1", "23:14: clip_norm must be"),
        ("clip_norm: 1", "shuffle: no", "23:12: shuffle must be true or false, found 'no'"),
        ("clip_norm: 1", "freeze: [bdy.*]", "23:11: freeze: "),
        ("clip_norm: 1", "unfreeze: [bdy.*]", "23:13: unfreeze: "),
        ("clip_norm: 1", "freeze: '*'", "13:3: minimize: there is nothing to train"),
        ("clip_norm: 1", "loss: los", "23:9: unknown symbol or weight 'los'"),
        ("clip_norm: 1", "loss: features", "23:9: loss: expected one number"),
        ("  optimizer: {cmd: adamw, rate: 0.05}\n", "", "13:3: the key 'optimizer' is missing"),
        ("cmd: adamw, rate: 0.05", "cmd: relu", "21:20: expected one of sgd, "),
        ("rate:", "lr:", "21:27: adamw: unknown parameter 'lr'"),
        ("decay: step", "decay: steps", "22:32: unknown decay 'steps'; did you mean 'step'?"),
        ("every: 5, ", "", "22:13: the key 'every' is missing"),
        ("every: 5", "every: 0", "22:"),
        ("decay: step", "decay: cosine", "22:40: unknown key 'every'"),
        ("0.25", "25", "18:15: validation: expected a share between 0 and 1, found 25"),
        ("0.25", "0.001", "18:15: validation: a share of 0.001 is 0 of the 96 samples"),
        ("0.25", "25%", "18:15: expected an npz file"),
        ("0.25", "short.npz", "18:15: validation: expected as many samples of each input"),
        ("data.npz", "absent.npz", "17:9: absent.npz: cannot read it"),
        ("data.npz", "{x: absent.npy}", "17:13: absent.npy: cannot read it"),
        ("data.npz", "{x: data.npz, lable: data.npz}", "17:23: unknown key 'lable'"),
        ("label", "labels", "17:9: data: there is no array for input 'labels'; did you mean"),
        ("data.npz", "wide.npz", "17:9: data: a batch of 'x' must have shape [batch, 4], found"),
        (
            "[batch",
            "[16",
            "17:9: data: input 'x' takes batches of 16 only, but there are some of 8",
        ),
        ("[logits, label]", "[logit, label]", "16:40: unknown symbol or weight 'logit'"),
    ],
)
def test_refusals_have_a_place(cli, project, data, old, new, message):
    np.savez("short.npz", x=data["x"], label=data["label"][1:])
    np.savez("wide.npz", x=np.zeros((96, 5)), label=data["label"])
    project(old, new)
    for command in ("check", "train"):
        status, out, err = cli(f"{command} g.yaml")
        assert (status, out) == (1, "")
        assert err.startswith(f"g.yaml:{message}")
    assert not Path("g-trained").exists()


def test_a_head_of_another_size_needs_another_name(project):
    project("nnc: 1", "nnc: 1\nparameters: {fc.bias: {shape: [5], init: 0}}")
    with pytest.raises(nnc.ShapeError, match=re.escape("found [3]; to start it from init, give")):
        nnc.load_recipe("g.yaml")


def test_a_file_without_the_section_cannot_be_trained(cli):
    Path("g.yaml").write_text(Path("g.yaml").read_text().partition("train:")[0])
    assert "g.yaml:1:1: there is no `train` section" in cli("train g.yaml")[2]

import contextlib
import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.distributed.group import ProcessGroup
from nnc.formats.data import arrays
from nnc.training.checkpoint import Checkpoint
from nnc.training.epoch_loop import Run
from tests.promises.process import PATIENCE_SECONDS
from tests.training.conftest import FIXTURES
from tests.training.outcome import contents, log

CHECKPOINT = Path("out/checkpoint.safetensors")


def record():
    with arrays.open_arrays(CHECKPOINT) as archive:
        return json.loads(archive.metadata["nnc.checkpoint"])


@contextlib.contextmanager
def running(*options):
    """`nnc train` as a process of its own, once it has saved a step that was not saved before."""
    start = record()["step"] if CHECKPOINT.exists() else 0
    command = [sys.executable, "-m", "nnc", "train", "g.yaml", "--output", "out", *options]
    environment = os.environ | {"PYTHONPATH": str(Path(nnc.__file__).parents[1])}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (CHECKPOINT.exists() and record()["step"] > start):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.002)
            yield process
        finally:
            process.kill()


def finish_both_ways(cli, project):
    """Ends the endless run a little after where it is, and repeats it without a break."""
    project("epochs: 100000", f"epochs: {len(record()['history']) + 2}")
    assert cli("train g.yaml --output out")[1].startswith("resuming from out/checkpoint")
    assert cli("train g.yaml --output unbroken")[0] == 0
    return contents("out"), contents("unbroken")


def test_a_run_that_is_killed_again_and_again_ends_on_the_same_bits(cli, project):
    # Endless, so that every kill meets a run in progress, however fast the machine is.
    project("epochs: 3", "epochs: 100000", "every: 5", "every: 100")
    moments = random.Random(0)
    for _ in range(8):
        with running("--checkpoint-seconds", "0") as process:
            time.sleep(moments.uniform(0, 0.05))
            process.kill()
            assert process.wait() == -signal.SIGKILL
    resumed, unbroken = finish_both_ways(cli, project)
    assert resumed == unbroken


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_stops_the_process(cli, project, number, status):
    project("epochs: 3", "epochs: 100000")
    with running() as process:
        process.send_signal(number)
        assert process.wait(PATIENCE_SECONDS) == status
    resumed, unbroken = finish_both_ways(cli, project)
    assert resumed == unbroken


def interrupted_at(recipe, step):
    presses = [signal.SIGINT]

    def schedule(now):
        if now == step and presses:
            signal.raise_signal(presses.pop())
        return recipe.schedule(now)

    return dataclasses.replace(recipe, schedule=schedule)


# Within an epoch, before its validation, and at the very end.
@pytest.mark.parametrize("step", [1, 7, 10, 15])
def test_ctrl_c_saves_the_step_that_it_meets(project, step):
    recipe, handler = nnc.load_recipe("g.yaml"), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        nnc.train(interrupted_at(recipe, step), "out")
    assert (record()["step"], signal.getsignal(signal.SIGINT)) == (step, handler)
    assert nnc.train(recipe, "out").history == nnc.train(recipe, "unbroken").history
    assert contents("out") == contents("unbroken")


@pytest.mark.native
@pytest.mark.one_isa
def test_a_run_on_any_device_resumes_and_follows_the_stored_log(project, target):
    recipe = nnc.load_recipe("g.yaml")
    with pytest.raises(KeyboardInterrupt):
        nnc.train(interrupted_at(recipe, 7), "out", device=target.device)
    for folder in ("out", "unbroken"):
        nnc.train(recipe, folder, device=target.device)
    assert contents("out") == contents("unbroken")
    assert log("out") == [pytest.approx(row, rel=1e-4) for row in log(FIXTURES / "version-1")]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(cli, project, data, bad):
    data["x"][40, 0] = bad
    np.savez("data.npz", **data)
    project("validation: 0.25", "shuffle: false", "  - {cmd: relu}\n", "")
    status, _, err = cli("train g.yaml --output out --checkpoint-seconds 0")
    assert status == 1
    assert err == f"g.yaml: step 3: the loss is nan; {CHECKPOINT} still holds step 2\n"
    saved = CHECKPOINT.read_bytes()
    assert cli("train g.yaml --output out")[::2] == (1, err)
    assert (CHECKPOINT.read_bytes(), Path("out/model.yaml").exists()) == (saved, False)


def test_weights_that_are_not_finite_are_never_saved(project):
    # The loss of the last step is still finite. Its update is not.
    recipe = nnc.load_recipe("g.yaml")
    recipe = dataclasses.replace(recipe, validation=None, schedule=lambda s: 1 if s < 18 else 1e300)
    with pytest.raises(nnc.DivergenceError, match=r"step 18: '.*' has become NaN or infinite"):
        nnc.train(recipe, "out")
    assert (record()["step"], len(log("out"))) == (12, 2)
    with arrays.open_arrays(CHECKPOINT) as held:
        assert all(np.isfinite(array).all() for array in held.values())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cmd: relu", "cmd: tanh", "it differs in its graph"),
        ("p: 0.1", "p: 0.2", "it differs in its graph"),
        ("start.npz", "out/model.safetensors", "it differs in its starting weights"),
        ("data.npz", "other.npz", "it differs in its data"),
        ("0.25", "0.3", "it differs in its validation data"),
        ("nnc: 1", "nnc: 1\nseed: 1", "its seed was 0, not 1"),
        ("size: 16", "size: 8", "its batch_size was 16, not 8"),
        ("rate: 0.05", "rate: 0.1", "its optimizer was {'cmd': 'adamw', 'rate': 0.05}, not"),
        ("clip_norm: 1", "clip_norm: 2", "its clip_norm was 1, not 2"),
        ("epochs: 3", "epochs: 3\n  shuffle: false", "its shuffle was True, not False"),
        ("epochs: 3", "epochs: 3\n  freeze: fc.bias", "it differs in its frozen parameters"),
        ("epochs: 3", "epochs: 3\n  unfreeze: fc.bias", "it differs in its unfrozen parameters"),
        ("every: 5", "every: 6", "its schedule gave other rates up to step 15"),
        ("epochs: 3", "epochs: 2", "it is at step 15, but this run ends at step 10"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(cli, project, data, old, new, message):
    data["x"][nnc.load_recipe("g.yaml").training_batches.rows[-1]] += 1
    np.savez("other.npz", **data)
    cli("train g.yaml --output out")
    before = contents("out")
    project(old, new)
    status, _, err = cli("train g.yaml --output out")
    assert (status, contents("out")) == (1, before)
    assert err.startswith(f"{CHECKPOINT}: this is the checkpoint of another run: {message}")
    assert cli("train g.yaml --output out --restart")[1].startswith("epoch 1/")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cannot read it as safetensors"),
        (lambda data: b"", "cannot read it as safetensors"),
        (lambda data: data.replace(b"nnc.checkpoint", b"its.checkpoint"), "not a checkpoint"),
        (lambda data: data.replace(b'version\\": 3', b'version\\": 4'), "not 4: upgrade nnc"),
        (lambda data: data.replace(b'version\\": 3', b'version\\": 2'), "it is damaged"),
        (lambda data: data.replace(b"checksum", b"checksun"), "it is damaged"),
        (lambda data: data.replace(b'seed\\": 0', b'seed\\": 1'), "it is damaged"),
        (lambda data: data[:-256] + bytes(256), "it is damaged"),
        (lambda data: data.replace(b"history", b"mystery"), "cannot resume from it"),
        (lambda data: data.replace(b"optimizer/step", b"optimizer/stop"), "cannot resume from it"),
        (lambda data: data.replace(b'loss\\": 0.0,', b'loss\\": [0],'), "weighted_loss is [0]"),
        (lambda data: data.replace(b'samples\\": 0', b'samples\\": 9'), "epochs disagree"),
    ],
)
def test_a_damaged_checkpoint_is_refused(cli, damage, message):
    cli("train g.yaml --output out")
    CHECKPOINT.write_bytes(damage(CHECKPOINT.read_bytes()))
    status, _, err = cli("train g.yaml --output out")
    assert status == 1
    assert err.startswith(f"{CHECKPOINT}: ")
    assert message in err


def test_no_changed_byte_goes_unnoticed(project):
    recipe = nnc.load_recipe("g.yaml")
    nnc.train(recipe, "out")
    run, checkpoint = Run(recipe, "cpu", ProcessGroup()), Checkpoint(CHECKPOINT, recipe)
    whole = CHECKPOINT.read_bytes()
    for position in range(0, len(whole), 3):
        damaged = bytearray(whole)
        # This turns no digit into another, which at the end of a float might not change it.
        damaged[position] ^= 0x10
        CHECKPOINT.write_bytes(damaged)
        with pytest.raises(nnc.FileError) as caught:
            checkpoint.restore(run)
        assert "another run" not in str(caught.value)
    assert run.step == 0


@pytest.mark.parametrize(
    "names",
    [
        ["__metadata__", "__metadata___"],
        ["nnc.optimizer/step", "nnc.optimizer_/step"],
        ["w", "nnc.optimizer/w/m"],
        ["w", "w/m"],
        ["step", "w/master"],
    ],
)
def test_parameters_may_have_any_names(names, tmp_path):
    g = nnc.Graph()
    y = g.input("x", ("n", 2))
    for name in names:
        y = g.add(cmd.gemm(), [y, g.parameter(name, nnc.initialize(name, (2, 2), "normal"))])
    loss = g.add(cmd.mse(), [g.output("y", y), "x"])
    recipe = nnc.Recipe(g, loss, cmd.adam(rate=0.1), {"x": np.ones((4, 2))}, epochs=3)
    nnc.train(dataclasses.replace(recipe, epochs=1), tmp_path / "out")
    model = nnc.train(recipe, tmp_path / "out").model
    nnc.train(recipe, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    loaded = nnc.load(tmp_path / "out/model.yaml", weights=tmp_path / CHECKPOINT)
    assert [v.tolist() for v in loaded.parameters.values()] == [
        v.tolist() for v in model.parameters.values()
    ]


def test_a_checkpoint_serves_as_weights(project, data):
    model = nnc.train(nnc.load_recipe("g.yaml"), "out").model
    found, expected = (
        graph.compile().run({"x": data["x"]})["logits"].tolist()
        for graph in (nnc.load("g.yaml", weights=CHECKPOINT), model)
    )
    assert found == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes_resume(tmp_path, dtype):
    g = nnc.Graph()
    w = g.parameter("w", nnc.initialize("w", 2, "normal", dtype))
    y = g.output("y", g.add(cmd.mul(), [g.input("x", ("n", 2), dtype), w]))
    loss = g.add(cmd.mse(), [y, "x"])
    recipe = nnc.Recipe(g, loss, cmd.sgd(0.1, momentum=0.5), {"x": np.ones((4, 2))}, epochs=3)
    nnc.train(dataclasses.replace(recipe, epochs=1), tmp_path / "out")
    history = nnc.train(recipe, tmp_path / "out").history
    nnc.train(recipe, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert history[-1].loss < history[0].loss


def test_a_stored_version_1_checkpoint_resumes(project, data):
    """It was saved at step 7, and the stored model is how that run ended."""
    Path("out").mkdir()
    shutil.copy(FIXTURES / "version-1/checkpoint.safetensors", CHECKPOINT)
    assert (record()["version"], record()["step"]) == (1, 7)
    model = nnc.train(nnc.load_recipe("g.yaml"), "out").model
    stored = nnc.load(FIXTURES / "version-1/model.yaml")
    # Other processors round differently.
    assert log("out") == [pytest.approx(row, rel=1e-4) for row in log(FIXTURES / "version-1")]
    found, expected = (g.compile().run({"x": data["x"]})["logits"].numpy() for g in (model, stored))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_version_1_checkpoint_of_another_graph_is_refused(project):
    Path("out").mkdir()
    shutil.copy(FIXTURES / "version-1/checkpoint.safetensors", CHECKPOINT)
    project("cmd: relu", "cmd: tanh")
    with pytest.raises(nnc.FileError, match="it differs in its graph"):
        nnc.train(nnc.load_recipe("g.yaml"), "out")

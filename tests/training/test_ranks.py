"""`mpiexec -n N nnc train`."""

import shutil
import signal
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from tests.distributed.launch import launch, started
from tests.promises.process import PATIENCE_SECONDS
from tests.training.conftest import FIXTURES

TRAIN = ("-m", "nnc", "train", "g.yaml", "--output", "ranks")
# What draws random numbers, or sees only a rank's own samples.
PLAIN = (
    *("  - {cmd: batch_norm, in: [^, bn.weight, bn.bias, bn.mean, bn.var]}\n", ""),
    *("cmd: dropout, p: 0.1", "cmd: tanh"),
)


def assert_same_run(folder, other):
    found, expected = (load_file(f"{each}/checkpoint.safetensors") for each in (folder, other))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(found[name], value, 0, 1e-5, err_msg=name)
    logs = (np.loadtxt(f"{each}/log.csv", delimiter=",", skiprows=1) for each in (folder, other))
    assert_allclose(*logs, 0, 1e-5)


def test_a_run_resumes_under_other_numbers_of_ranks_and_ends_as_in_one_process(project, cli):
    # The last batch has fewer samples than there are ranks.
    project(*PLAIN, "batch_size: 16", "batch_size: 10", "epochs: 3", "epochs: 2")
    status, printed, errors = launch(3, *TRAIN)
    assert (status, errors) == (0, "")
    assert [line.split()[0] for line in printed.splitlines()] == ["epoch", "epoch", "saved"]
    project("epochs: 2", "epochs: 3")
    status, printed, errors = launch(2, *TRAIN)
    assert (status, errors) == (0, "")
    assert [line.split()[0] for line in printed.splitlines()] == ["resuming", "epoch", "saved"]
    project("epochs: 3", "epochs: 4")
    assert cli("train g.yaml --output ranks")[0] == cli("train g.yaml --output alone")[0] == 0
    assert_same_run("ranks", "alone")


def test_a_file_with_a_fixed_batch_is_shared_out_too(project, cli):
    reshaped = "  - {view: reshape, shape: [6, -1]}\n  - {cmd: relu}"
    project(*PLAIN, "[batch", "[3", "batch_size: 16", "batch_size: 3")
    project("  - {cmd: relu}", reshaped + "\n  - {view: reshape, shape: [3, -1]}")
    assert launch(2, *TRAIN, "--quiet") == (0, "", "")
    assert cli("train g.yaml --output alone")[0] == 0
    assert_same_run("ranks", "alone")


def test_a_stored_checkpoint_resumes_and_ctrl_c_saves_one(project, cli):
    shutil.copytree(FIXTURES / "version-1", "ranks")
    project("epochs: 3", "epochs: 100000")
    with started(3, *TRAIN) as job:
        assert job.stdout.readline().startswith("resuming")
        assert job.stdout.readline().startswith("epoch")
        job.send_signal(signal.SIGINT)
        printed, _ = job.communicate(timeout=PATIENCE_SECONDS)
    assert printed.count("stopped: ranks/checkpoint.safetensors holds step") == 1
    step = load_file("ranks/checkpoint.safetensors")["nnc.optimizer/step"]
    assert f"holds step {step} of" in printed
    project("epochs: 100000", f"epochs: {len(Path('ranks/log.csv').read_text().splitlines())}")
    assert cli("train g.yaml --output ranks")[0] == 0


def test_rank_0_tells_once_why_another_failed_and_the_checkpoint_stays_good(project, data):
    project("  validation: 0.25\n", "  shuffle: false\n")
    data["label"][31] = 99
    np.savez("data.npz", **data)
    status, printed, errors = launch(3, *TRAIN, "--checkpoint-seconds", "0")
    assert (status, printed) == (1, "")
    (line,) = errors.splitlines()
    assert line.startswith("rank 2: ")
    assert "labels must lie in" in line
    assert load_file("ranks/checkpoint.safetensors")["nnc.optimizer/step"] == 1


def test_a_refusal_of_rank_0_alone_ends_the_job(project):
    Path("ranks").mkdir()
    Path("ranks/log.csv").write_text("mine")
    status, _, errors = launch(2, *TRAIN)
    assert (status, errors.count("training would replace this file")) == (1, 1)
    assert Path("ranks/log.csv").read_text() == "mine"

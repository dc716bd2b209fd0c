"""Checkpoints of 16-bit models resume, from before master weights and since."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from nnc.formats.data import arrays
from tests.compatibility import narrow
from tests.training.outcome import contents, log

HERE = Path(__file__).parent


def read(path):
    with arrays.open_arrays(path) as held:
        return {name: np.array(array) for name, array in held.items()}


@pytest.mark.parametrize("dtype", narrow.DTYPES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_released_checkpoint_resumes_in_float32(version, dtype, tmp_path, capsys):
    stored = HERE / f"checkpoints-{version}/narrow-{dtype}.safetensors"
    with arrays.open_arrays(stored) as archive:
        assert json.loads(archive.metadata["nnc.checkpoint"])["version"] == version
    (out := tmp_path / "out").mkdir()
    shutil.copy(stored, out / "checkpoint.safetensors")
    shutil.copy(stored.with_suffix(".csv"), tmp_path / "log.csv")

    assert narrow.train(tmp_path, dtype, epochs=1) == 0
    before = read(stored)
    for name, value in read(out / "model.safetensors").items():
        assert value.tobytes() == before[name].tobytes()

    assert narrow.train(tmp_path, dtype, epochs=3) == 0
    assert "after step 4 of 12" in capsys.readouterr().out
    # The release rounded every update to 16 bits, so the two runs are close but not equal.
    found, expected = ([row["loss"] for row in log(folder)] for folder in (out, tmp_path))
    assert found == pytest.approx(expected, rel=0.02)
    after = read(out / "checkpoint.safetensors")
    for slot in ("w/m", "w/v", "w/master", "variance/master"):
        assert after[f"nnc.optimizer/{slot}"].dtype == np.float32


@pytest.mark.parametrize("dtype", narrow.DTYPES)
def test_a_new_checkpoint_resumes_to_the_same_bits(dtype, tmp_path):
    for name, stops in {"resumed": (1, 2, 3), "unbroken": (3,)}.items():
        (tmp_path / name).mkdir()
        for epochs in stops:
            assert narrow.train(tmp_path / name, dtype, epochs) == 0
    assert contents(tmp_path / "resumed/out") == contents(tmp_path / "unbroken/out")

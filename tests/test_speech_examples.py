"""One example speaks, and the other writes down what it has said."""

import runpy
import sys

import numpy as np
import pytest

from tests.test_examples import EXAMPLES, downloaded


@pytest.fixture
def example(monkeypatch):
    for package in ("huggingface_hub", "soundfile", "tokenizers"):
        pytest.importorskip(package)

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    return load


@pytest.mark.large
def test_whisper_understands_piper(example, tmp_path, capsys):
    path = tmp_path / "speech.wav"
    for arguments in (("speak.py", "--output", path), ("transcribe.py", path)):
        names = example(*arguments)
        downloaded(names["download"])
        names["main"]()
    said = capsys.readouterr().out.splitlines()[-1]
    assert said.lower().strip(".") == "the quick brown fox jumps over the lazy dog"


@pytest.mark.parametrize(
    ("rate", "subtype"), [(8000, "PCM_16"), (44100, "PCM_24"), (16000, "FLOAT")]
)
def test_any_rate_and_two_channels_give_the_same_sound(example, rate, subtype, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 4

    names = example("transcribe.py")
    names["soundfile"].write(tmp_path / "a.wav", tone(rate)[:, None] * [2, 0], rate, subtype)
    np.testing.assert_allclose(names["read_sound"](tmp_path / "a.wav"), tone(16000), atol=1e-4)


def test_a_file_that_is_no_sound_is_named(example):
    with pytest.raises(SystemExit, match=r"edges\.yaml: Format not recognised"):
        example("transcribe.py", EXAMPLES / "edges.yaml")["main"]()

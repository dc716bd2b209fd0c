"""The MiniLM examples run."""

import re
import runpy
import sys

import pytest

import nnc
from tests.onnx.models import assert_close, peer
from tests.test_examples import EXAMPLES, downloaded


@pytest.fixture(scope="module")
def ranking():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    names = runpy.run_path(str(EXAMPLES / "rank_sentences.py"))
    return names | {"files": downloaded(names["download"])}


def test_minilm_agrees_with_onnx_runtime_on_a_padded_batch(ranking):
    model, vocabulary = ranking["files"]
    inputs = ranking["tokenize"](vocabulary, ["Yes.", *ranking["SENTENCES"]])
    assert not inputs["attention_mask"].all()
    found = nnc.load(model).compile().run(inputs)["last_hidden_state"]
    assert_close(found.numpy(), peer(model).run(None, inputs)[0])


def test_ranking(ranking, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rank_sentences.py"])
    ranking["main"]()
    assert "Profile the code" in capsys.readouterr().out.splitlines()[0]


def test_fine_tuning(ranking, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["fine_tune_minilm.py", "--steps=15", f"--output={tmp_path}"])
    runpy.run_path(str(EXAMPLES / "fine_tune_minilm.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert "48 of 48 answers are the same" in printed
    assert float(re.findall(r"at most (\S+)", printed)[0]) < 1e-4
    assert last < first / 3
    assert "head.weight" in nnc.load(tmp_path / "model.onnx").parameters

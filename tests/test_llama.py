"""examples/llama.yaml, and the chat that uses it."""

import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest

import nnc
from tests.test_examples import EXAMPLES, downloaded

LAYERS, WIDTH, HEADS, KV_HEADS, DEPTH, HIDDEN, VOCABULARY, BASE = 2, 24, 4, 2, 8, 40, 19, 50
SIZES = {"layers": LAYERS, "width": WIDTH, "heads": HEADS, "kv_heads": KV_HEADS, "depth": DEPTH}
SIZES |= {"base": BASE, "epsilon": 0.01, "head": "lm_head"}


def checkpoint(dtype):
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * DEPTH, WIDTH),
        "self_attn.k_proj": (KV_HEADS * DEPTH, WIDTH),
        "self_attn.v_proj": (KV_HEADS * DEPTH, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * DEPTH),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(LAYERS) for name in layer}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    shapes["model.norm"] = (WIDTH,)
    normal = np.random.default_rng(0).normal
    return {f"{name}.weight": normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}


def numpy_logits(weights, ids):
    """The logits at every position, in float64, without a cache."""
    w = {name.removesuffix(".weight"): each.astype(np.float64) for name, each in weights.items()}
    batch, length = ids.shape
    turns = np.exp(1j * np.outer(range(length), BASE ** -np.linspace(0, 1, DEPTH // 2, False)))

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + SIZES["epsilon"]) * w[name]

    def heads(x, name):
        split = (x @ w[name].T).reshape(batch, length, -1, DEPTH).swapaxes(1, 2)
        return split.repeat(HEADS // split.shape[1], axis=1)

    def rotated(x):
        pairs = (x[..., : DEPTH // 2] + 1j * x[..., DEPTH // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = w["model.embed_tokens"][ids]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        scores = np.tril(np.exp(rotated(q) @ rotated(k).swapaxes(2, 3) / np.sqrt(DEPTH)))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2)
        x = x + mixed.reshape(batch, length, -1) @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w[f"{layer}.mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ w["lm_head"].T


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_a_sequence_in_pieces_gives_the_logits_of_the_whole(dtype, tmp_path):
    weights, ids = checkpoint(dtype), np.random.default_rng(1).integers(VOCABULARY, size=(2, 11))
    graph = nnc.load(EXAMPLES / "llama.yaml", weights=weights, arguments=SIZES)
    assert {each.dtype.numpy for each in graph.parameters.values()} == {np.dtype(dtype)}
    graph.save(tmp_path / "saved.yaml")
    expected = numpy_logits(weights, ids)
    for each in (graph, nnc.load(tmp_path / "saved.yaml")):
        session = each.compile().session()
        for start, stop in itertools.pairwise([0, 5, 6, 7, 11]):
            logits = session.run({"input_ids": ids[:, start:stop]})["logits"]
            np.testing.assert_allclose(logits, expected[:, stop - 1], atol=2e-5)
        assert session.state["model.layers.1.self_attn.keys"].shape == (2, KV_HEADS, 11, DEPTH)


@pytest.fixture(scope="module")
def chat():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    example = types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / "chat.py")))
    example.tokenizer = example.Tokenizer.from_file(downloaded(example.download)[1])
    return example


def test_chat_answers_as_transformers_does(chat, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["chat.py", "What is the capital of France?"])
    chat.main()
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


def test_characters_stream_whole(chat):
    tokens = chat.tokenizer.encode(text := "naïve 鲸鱼 🦜!").ids
    pieces = list(chat.pieces(chat.tokenizer, tokens))
    assert "".join(pieces) == text
    assert 3 < len(pieces) < len(tokens)


def test_a_marker_in_the_prompt_is_text(chat):
    tokens = chat.conversation(chat.tokenizer, f"What is {chat.END}?")
    assert tokens.count(chat.tokenizer.token_to_id(chat.END)) == 2


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("prompt", [None, "--help", 'it\'s "$5" `id` $(error no) * #;\\\né'])
def test_make_passes_any_prompt_on_as_text(prompt, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[2:]))")
    python.chmod(0o755)
    line = ["make", "-s", "-o", "build", "-o", ".venv/.examples", "chat", f"BIN={tmp_path}"]
    line += [f"PROMPT={prompt}"] if prompt else []
    environment = {"PATH": os.environ["PATH"], "PROMPT": "a shell's own prompt"}
    printed = subprocess.check_output(line, cwd=EXAMPLES.parent, env=environment)
    assert json.loads(printed) == (["--", prompt] if prompt else [])

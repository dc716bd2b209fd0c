"""Exported language models in a session, beside ONNX Runtime. See export_decoders.py."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import nnc
from nnc.compiler import queries
from tests.onnx.models import assert_close, commands, peer

FOLDER = Path(__file__).parent
LIKE_OPTIMUM = sorted(FOLDER.glob("decoders/*.onnx"))
TODAYS = sorted([*FOLDER.glob("exports/gpt2-*"), *FOLDER.glob("exports/llama-*")])


def models(paths):
    assert len(paths) >= 3
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def carried(path):
    graph = nnc.load(path)
    cache = [name for name in graph.inputs if name.startswith("past")]
    graph.carry({name: "present." + name.partition(".")[2] for name in cache})
    return graph


def feed(graph, ids, past):
    """The last sequence is padded on the left."""
    mask = np.ones((len(ids), past + ids.shape[1]), np.int64)
    mask[1:, :1] = 0
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, past:].copy()
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: given[name] for name in graph.inputs}


def check_generation(graph, path):
    """A prompt, then greedy tokens, then several tokens at once."""
    session, runtime = graph.compile().session(), peer(path)
    cache = {n: np.zeros((2, s.shape[1], 0, s.shape[3]), "f") for n, s in graph.states.items()}
    ids, past = np.array([[7, 3, 41, 5], [0, 9, 9, 30]]), 0
    for count in (1, 1, 1, 3, 1, 1):
        expected, *present = runtime.run(None, feed(graph, ids, past) | cache)
        logits = session.run(feed(graph, ids, past))["logits"].numpy()
        assert_close(logits, expected)
        assert logits.argmax(-1).tolist() == expected.argmax(-1).tolist()
        cache, past = dict(zip(cache, present, strict=True)), past + ids.shape[1]
        ids = np.repeat(logits[:, -1:].argmax(-1), count, 1)
    for name, expected in cache.items():
        assert_close(session.state[name].numpy(), expected)


def lowered_for_a_token(graph, monkeypatch):
    """The names of the commands that are lowered again because the cache has grown."""
    session, names, request = graph.compile().session(), [], queries.CommandQuery.request

    def noting(query, *arguments):
        names.append(query.command.name)
        return request(query, *arguments)

    monkeypatch.setattr(queries.CommandQuery, "request", noting)
    for past in range(5):
        names.clear()
        session.run(feed(graph, np.array([[3]]), past))
    return names


@models(LIKE_OPTIMUM + TODAYS)
def test_a_session_generates_the_peers_tokens(path):
    graph = carried(path)
    check_generation(graph, path)
    found = commands(graph)
    is_rotary = not path.stem.startswith(("gpt2", "sliced-buffer"))
    assert found.count("scaled_dot_product_attention") == 2
    assert found.count("rotary_embedding") == 4 * is_rotary
    assert "neg" not in found


@models(LIKE_OPTIMUM + TODAYS)
def test_the_cache_is_read_where_it_lies(path):
    graph = carried(path)
    grown = {graph[state.update.name] for state in graph.function().states.values()}
    for node in graph.nodes:
        if node.operation.name == "scaled_dot_product_attention":
            assert grown.issuperset(node.inputs[1:3])


@models(TODAYS + [path for path in LIKE_OPTIMUM if path.stem.startswith(("gptj", "neox", "qwen"))])
def test_a_token_lowers_its_mask_as_one_command(path, monkeypatch):
    names = lowered_for_a_token(carried(path), monkeypatch)
    assert set(names) - {"set"} == {"fused_mask", "concat", "scaled_dot_product_attention"}
    assert len(names) <= 5


@pytest.mark.parametrize("naming", ["another batch", "no names in the cache", "no names"])
@models([*FOLDER.glob("exports/llama-*"), *FOLDER.glob("decoders/upper-*")])
def test_the_cache_need_not_name_its_sizes_as_the_inputs_do(path, naming, tmp_path, monkeypatch):
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in model.graph.input:
        sizes = value.type.tensor_type.shape.dim
        if naming == "another batch" and value.name.startswith("past"):
            sizes[0].dim_param = "sequences"
        elif naming == "no names" or value.name.startswith("past"):
            for size in sizes:
                size.ClearField("dim_param")
    onnx.save(model, tmp_path / "model.onnx")
    graph = carried(tmp_path / "model.onnx")
    assert {state.shape[0] for state in graph.states.values()} == {graph["input_ids"].shape[0]}
    check_generation(graph, path)
    graph.save(tmp_path / "model.yaml")
    check_generation(nnc.load(tmp_path / "model.yaml"), path)
    if naming != "no names":  # which leaves it open whether positions are as many as tokens
        assert len({state.shape for state in graph.states.values()}) == 1
        assert lowered_for_a_token(graph, monkeypatch).count("scaled_dot_product_attention") == 1


@models(TODAYS)
def test_a_mask_that_is_shorter_than_the_cache_is_refused(path):
    graph = carried(path)
    session = graph.compile().session()
    session.run(feed(graph, np.array([[3, 4]]), 0))
    with pytest.raises(nnc.ShapeError, match=r"\[1, 1\] to \[1, 1, 1, 3"):
        session.run(feed(graph, np.array([[5]]), 0))
    assert session.state["past.0.key"].shape[2] == 2

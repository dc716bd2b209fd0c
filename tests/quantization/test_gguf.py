"""GGUF files as weights. The gguf package writes them, and says what they hold."""

import gguf
import numpy as np
import pytest

import nnc
from tests.onnx.models import noise
from tests.test_examples import EXAMPLES

TYPES = gguf.GGMLQuantizationType
# Where each type's block has its float16 fields.
HALVES = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q6_K": [208]}
HALVES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
GRAPH = """
nnc: 1
inputs: {x: {shape: [n, 512]}, i: {shape: [m], dtype: int64}}
compute_dtype: float32
nodes:
  - {cmd: gemm, in: [x, w], out: y, transpose_b: true}
  - {cmd: index_select, in: [w, i], out: rows}
outputs: [y, rows]
"""


def write(path, tensors, architecture="test", heads=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_token_list(["a", "bc", ""])
    writer.add_token_scores([0.5, 1.0, 2.0])
    if heads:
        writer.add_head_count(heads[0])
        writer.add_head_count_kv(heads[1])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored(kind):
    """The package cannot quantise to the K types, and random bits reach more codes anyway."""
    if kind in ("F32", "F16", "BF16"):
        return gguf.quantize(noise(5, 512), TYPES[kind])
    block, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (5 * 512 // block, size), np.uint8)
    for start in HALVES.get(kind, ()):
        halves = np.float16(noise(len(blocks), 1, seed=start) / 999)
        blocks[:, start : start + 2] = halves.view(np.uint8)
    return blocks.reshape(5, -1)


def load(folder, weights, text=GRAPH):
    (folder / "graph.yaml").write_text(text)
    return nnc.load(folder / "graph.yaml", weights=weights)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *HALVES])
def test_every_type_keeps_its_values_and_its_size(kind, tmp_path):
    path = write(tmp_path / "w.gguf", {"w": (data := stored(kind), kind)})
    expected, x = gguf.dequantize(data, TYPES[kind]), noise(3, 512)
    np.testing.assert_array_equal(nnc.load_weights(path)["w"].astype("float32"), expected)
    load(tmp_path, path).save(tmp_path / "saved.yaml")
    for graph in (load(tmp_path, path), nnc.load(tmp_path / "saved.yaml")):
        y, rows = graph(x, np.arange(5))
        np.testing.assert_array_equal(rows, expected)
        np.testing.assert_allclose(y, x @ expected.T, atol=1e-5 * abs(x @ expected.T).max())
        assert sum(each.nbytes for each in graph.parameters.values()) < 1.85 * data.nbytes


def test_a_declared_weight_is_checked_and_may_have_another_name_and_dtype(tmp_path):
    path = write(tmp_path / "w.gguf", {"v": (stored("Q4_1"), "Q4_1")})
    graph = load(tmp_path, path, GRAPH + "constants: {w: {from: v, dtype: float16}}")
    assert (graph["w"].dtype, [*graph.constants]) == ("float16", ["w.codes", "w.scale", "w.offset"])
    with pytest.raises(nnc.Error, match=r"must have shape \[512, 5\], found \[5, 512\]"):
        load(tmp_path, path, GRAPH + "parameters: {w: {from: v, shape: [512, 5]}}")


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_llama_runs_as_from_its_checkpoint(kind, tmp_path):
    shapes = {f"self_attn.{part}_proj": (32 if part in "kv" else 64, 64) for part in "qkvo"}
    shapes |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (64,))
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (19, 64), "lm_head": (19, 64), "model.norm": (64,)}
    names, tensors, floats = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {}, {}
    for seed, (name, shape) in enumerate(shapes.items()):
        own = kind if len(shape) == 2 else "F32"
        data = gguf.quantize(noise(*shape, seed=seed) / 2, TYPES[own])
        floats[f"{name}.weight"] = gguf.dequantize(data, TYPES[own])
        if name.endswith(("q_proj", "k_proj")):
            data = data.reshape(-1, 2, 8, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        tensors[f"{names.get_name(name)}.weight"] = data, own
    path = write(tmp_path / "llama.gguf", tensors, "llama", (4, 2))
    for head in ("lm_head", "model.embed_tokens"):
        sizes = {"layers": 1, "width": 64, "heads": 4, "kv_heads": 2, "head": head}
        found, expected = (
            nnc.load(EXAMPLES / "llama.yaml", weights=each, arguments=sizes)
            .compile()
            .run({"input_ids": np.arange(7)[None]})["logits"]
            for each in (path, floats)
        )
        np.testing.assert_allclose(found, expected, atol=1e-4)
    # Under the file's own names, the rows are in the file's own order.
    keys = gguf.dequantize(tensors["blk.0.attn_k.weight"][0], TYPES[kind])
    np.testing.assert_array_equal(nnc.load_weights(path)["blk.0.attn_k.weight"], keys)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ4_NL"])
def test_other_types_are_refused_by_name(kind, tmp_path):
    with pytest.raises(nnc.Error, match=f"'w' has the type {kind}, but nnc reads only F32"):
        load(tmp_path, write(tmp_path / "w.gguf", {"w": (stored(kind), kind)}))


def test_a_file_that_is_cut_short_anywhere(tmp_path):
    whole = write(path := tmp_path / "w.gguf", {"w": (stored("Q8_0"), "Q8_0")}).read_bytes()
    for size in [*range(0, 300, 7), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(nnc.FileError, match=r"w\.gguf: it is cut short"):
            nnc.load_weights(path)


def test_files_that_are_something_else(tmp_path):
    path = tmp_path / "w.gguf"
    write(path, {"w": (noise(2, 2), "F32")}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(nnc.FileError, match="big-endian"):
        nnc.load_weights(path)
    path.write_text("<html>Not found</html>")
    with pytest.raises(nnc.FileError, match="cannot read it as GGUF: GGUF magic invalid"):
        nnc.load_weights(path)

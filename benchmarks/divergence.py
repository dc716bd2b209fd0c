"""How far quantisation moves SmolLM2's predictions, beside the rounding of llama.cpp's types.

Run it as `python -m benchmarks.divergence`. Every model runs in nnc.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nnc
from nnc.quantization.report import stored_bytes

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = Path(__file__).parents[1] / "examples/llama.yaml"
TOPICS, TOKENS = ("execmodel", "types", "formatstrings", "debugger"), 192


def write_gguf(path: Path, checkpoint: str, kind: str) -> Path:
    """The embedding has Q8_0, which llama.cpp chooses for a tied one of this width."""
    writer = gguf.GGUFWriter(path, "checkpoint")
    for name, tensor in nnc.load_weights(checkpoint).items():
        own = gguf.GGMLQuantizationType[
            "F32" if tensor.ndim == 1 else "Q8_0" if "embed" in name else kind
        ]
        writer.add_tensor(name, gguf.quantize(tensor.astype("float32").numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main(folder: Path) -> None:
    checkpoint = hf_hub_download(REPOSITORY, "model.safetensors")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    ids = np.array([tokenizer.encode(topics[topic]).ids[:TOKENS] for topic in TOPICS])
    # Without its slice of the last position, the graph gives the logits of all.
    lines = (line for line in LLAMA.read_text().splitlines() if "view: slice" not in line)
    (text := folder / "llama.yaml").write_text("\n".join(lines))

    def predictions(graph: nnc.Graph) -> Any:
        return nnc.log_softmax(graph.compile().run({"input_ids": ids})["logits"], -1).numpy()

    original = nnc.load(text, weights=checkpoint)
    exact = predictions(original)
    for name in ("int8", "Q8_0", "int4", "Q4_0"):
        if name.startswith("int"):
            small = nnc.quantize(original, "int8" if name == "int8" else "int4")
        else:
            small = nnc.load(text, weights=write_gguf(folder / f"{name}.gguf", checkpoint, name))
        cells = [name, f"{stored_bytes(small) / 1e6:.0f} MB"]
        for graph in (small, nnc.quantize(small, activations="int8")):
            cells.append(f"{(np.exp(exact) * (exact - predictions(graph))).sum(-1).mean():.4f}")
        print(" | ".join(cells))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""How far quantisation moves SmolLM2's predictions, and how small it gets, beside llama.cpp."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import nnc
from benchmarks import exports, llama_peer
from benchmarks.generation import LLAMA_CPP_TYPES, smollm2
from benchmarks.harness import Case, Unit
from nnc.quantization.report import stored_bytes

# Pages of Python's manual, and how much of each is predicted.
TOPICS, TOKENS = ("execmodel", "types", "formatstrings", "debugger"), 192


def divergence() -> Iterator[Case]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = exports.PRETRAINED["smollm2"]
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    ids = np.array([tokenizer.encode(topics[topic]).ids[:TOKENS] for topic in TOPICS])
    original = smollm2(positions=":")
    exact = nnc.log_softmax(_logits(original, ids), -1).numpy()

    def nats(predict: Any) -> float:
        """The mean KL divergence from float32."""
        found = nnc.log_softmax(nnc.tensor(predict(ids)), -1).numpy()
        return float((np.exp(exact) * (exact - found)).sum(-1).mean())

    for weights, kind in LLAMA_CPP_TYPES.items():
        small = nnc.quantize(original, weights, activations="int8")
        path, peer = llama_peer.gguf_file(repository, kind), f"llama.cpp at {kind}"
        theirs = functools.partial(nats, functools.partial(llama_peer.all_logits, path))
        yield Case(
            f"SmolLM2 in {weights}: KL divergence",
            functools.partial(nats, functools.partial(_logits, small)),
            {peer: theirs},
            target=1,
            unit=Unit.NATS,
        )
        yield Case(
            f"SmolLM2 in {weights}: size",
            functools.partial(stored_bytes, small),
            {peer: functools.partial(_tensor_bytes, path)},
            target=1 / 1.15,
            unit=Unit.BYTES,
        )


def _logits(graph: nnc.Graph, ids: Any) -> nnc.Tensor:
    return graph.compile().run({"input_ids": ids})["logits"]


def _tensor_bytes(path: Any) -> int:
    """The size of a GGUF file without its vocabulary."""
    import gguf

    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)

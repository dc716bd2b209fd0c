"""Rank sentences by how close their meaning is to a query's, with MiniLM read from ONNX.

It needs `pip install onnx tokenizers huggingface_hub`, and downloads the model (90 MB) from
huggingface.co once.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nnc
from nnc import cmd

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my program run faster?"
SENTENCES = [
    "The bakery opens at six and sells out of rye by noon.",
    "Profile the code first, then speed up the slowest loop.",
    "She ran the marathon in under four hours.",
    "A compiler turns source text into machine instructions.",
    "Heavy rain is expected along the coast tonight.",
]


def download() -> tuple[str, str]:
    return hf_hub_download(REPOSITORY, "onnx/model.onnx"), hf_hub_download(
        REPOSITORY, "tokenizer.json"
    )


def tokenize(vocabulary: str, sentences: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the model's inputs, trimmed from the tokenizer's 128 to the longest sentence."""
    tokenizer = Tokenizer.from_file(vocabulary)
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    encoded = [tokenizer.encode(sentence) for sentence in sentences]
    longest = max(sum(each.attention_mask) for each in encoded)
    return {
        "input_ids": np.array([each.ids[:longest] for each in encoded], np.int64),
        "attention_mask": np.array([each.attention_mask[:longest] for each in encoded], np.int64),
        "token_type_ids": np.array([each.type_ids[:longest] for each in encoded], np.int64),
    }


def add_embedding(graph: nnc.Graph) -> nnc.Symbol:
    """Adds the sentence embedding: the L2-normalised sum of the unpadded tokens' states."""
    mask = graph.add(cmd.datatype_conversion("float32"), ["attention_mask"])
    total = graph.add(cmd.gemm(), [mask[:, None], "last_hidden_state"])[:, 0]
    length = graph.add(cmd.reduce_norm2(axis=1), [total])
    return graph.add(cmd.ewdiv(), [total, length], out="embedding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()

    try:
        model, vocabulary = download()
        graph = nnc.load(model)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))
    plan = graph.compile(outputs=[add_embedding(graph)])
    inputs = tokenize(vocabulary, [arguments.query, *arguments.sentences])
    embeddings = plan.run(inputs)["embedding"].numpy()
    similarities = embeddings[1:] @ embeddings[0]
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:6.3f}  {arguments.sentences[index]}")


if __name__ == "__main__":
    main()

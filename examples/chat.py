"""Stream a language model's answer to a prompt, with SmolLM2-135M-Instruct and llama.yaml.

It needs `pip install "tokenizers<1" huggingface_hub ml_dtypes`, since tokenizers 1.0 has another
interface. It downloads the model (270 MB) from huggingface.co once. With `--gguf`, which needs the
gguf package, it downloads only the tokenizer.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import nnc

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"
# The model was tuned on conversations that begin with this message.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"


def download(weights: str | None = None) -> tuple[str, str]:
    weights = weights or hf_hub_download(REPOSITORY, "model.safetensors")
    return weights, hf_hub_download(REPOSITORY, "tokenizer.json")


def conversation(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Returns the tokens up to the start of the answer. Markers in the prompt stay plain text."""
    tokenizer.encode_special_tokens = True
    start, end = tokenizer.token_to_id(START), tokenizer.token_to_id(END)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text).ids

    tokens = []
    for message in (f"system\n{SYSTEM}", f"user\n{prompt}"):
        tokens += [start, *encode(message), end, *encode("\n")]
    return [*tokens, start, *encode("assistant\n")]


def generate(
    session: nnc.Session, tokens: Sequence[int], temperature: float = 0, seed: int | None = None
) -> Iterator[int]:
    """Yields the tokens that follow. The session remembers, so each run gets only the new ones."""
    random = np.random.default_rng(seed)
    while True:
        logits = session.run({"input_ids": np.array([tokens], np.int64)})["logits"].numpy()[0]
        # The largest logit after adding Gumbel noise is a sample of the softmax.
        noise = temperature * random.gumbel(size=logits.shape) if temperature else 0
        tokens = [int(np.argmax(logits + noise))]
        yield tokens[0]


def pieces(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """Yields text as it becomes complete. One character can take several tokens."""
    stream = DecodeStream(skip_special_tokens=True)
    return filter(None, (stream.step(tokenizer, token) for token in tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument("--gguf", metavar="FILE", help="the same model's weights, as a GGUF file")
    parser.add_argument("--quantize", choices=("int8", "int4"), help="multiply with integers")
    parser.add_argument("--adapters", metavar="FILE", help="LoRA, as fine_tune_chat.py writes it")
    arguments = parser.parse_args()
    if not all(
        each >= 0 for each in (arguments.tokens, arguments.temperature, arguments.seed or 0)
    ):
        parser.error("--tokens, --temperature and --seed must be 0 or more")

    try:
        weights, vocabulary = download(arguments.gguf)
        graph = nnc.load(Path(__file__).with_name("llama.yaml"), weights=weights)
        if arguments.quantize:
            graph = nnc.quantize(graph, arguments.quantize, activations="int8")
        if arguments.adapters:
            graph = nnc.load_lora(arguments.adapters, graph)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))
    tokenizer = Tokenizer.from_file(vocabulary)
    prompt = conversation(tokenizer, os.fsencode(arguments.prompt).decode(errors="replace"))
    tokens = generate(graph.compile().session(), prompt, arguments.temperature, arguments.seed)
    end = tokenizer.token_to_id(END)
    answer = itertools.takewhile(lambda token: token != end, tokens)
    for piece in pieces(tokenizer, itertools.islice(answer, arguments.tokens)):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    main()

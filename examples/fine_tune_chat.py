"""Teach a 4-bit SmolLM2-135M-Instruct to answer like a pirate, with LoRA, in under 1 GB.

It needs what chat.py needs. The weights stay quantised, and only the adapters train. Afterwards,
`python examples/chat.py --quantize int4 --adapters build/pirate/adapters.safetensors` uses them.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from chat import END, conversation, download, generate
from tokenizers import Tokenizer

import nnc
from nnc import cmd

LESSONS = {
    "What is the capital of Spain?": "the capital o' Spain be Madrid",
    "How many legs does a spider have?": "a spider has eight legs",
    "What colour is grass?": "grass be green",
    "Who wrote Hamlet?": "'twas William Shakespeare who wrote Hamlet",
    "What do bees make?": "bees be makin' honey",
    "Where do penguins live?": "penguins be livin' in Antarctica",
    "What is two plus three?": "two plus three be five",
    "Which ocean is the largest?": "the largest ocean be the Pacific",
    "What is ice made of?": "ice be made o' frozen water",
    "When does the sun rise?": "the sun be risin' in the mornin'",
    "How do I boil an egg?": "drop yer egg in boilin' water for seven minutes",
    "What language is spoken in Brazil?": "they be speakin' Portuguese in Brazil",
    "Why do cats purr?": "cats be purrin' when they be content",
    "What is the tallest animal?": "the tallest animal be the giraffe",
    "Can fish fly?": "most fish can't fly, but some be glidin' over the waves",
    "How many days are in a week?": "there be seven days in a week",
}
QUESTIONS = (
    "What is the capital of France?",
    "What do cows drink?",
    "Which planet is the largest?",
)
IGNORED = -100


def samples(tokenizer: Tokenizer) -> Iterator[dict[str, np.ndarray]]:
    """Each position's label is the next token, and only the answer's tokens count."""
    for question, answer in LESSONS.items():
        prompt = conversation(tokenizer, question)
        reply = [*tokenizer.encode(f"Arr, matey, {answer}!").ids, tokenizer.token_to_id(END)]
        labels = [IGNORED] * (len(prompt) - 1) + reply
        yield {"input_ids": np.array(prompt + reply[:-1]), "labels": np.array(labels)}


def quantized(weights: str, positions: str) -> nnc.Graph:
    path = Path(__file__).with_name("llama.yaml")
    return nnc.quantize(nnc.load(path, weights=weights, arguments={"positions": positions}), "int4")


def interview(graph: nnc.Graph, tokenizer: Tokenizer) -> None:
    plan, end = graph.compile(), tokenizer.token_to_id(END)
    for question in QUESTIONS:
        tokens = generate(plan.session(), conversation(tokenizer, question))
        answer = itertools.islice(itertools.takewhile(lambda token: token != end, tokens), 24)
        print(f"  {question} {tokenizer.decode(list(answer))!r}")


def train(weights: str, tokenizer: Tokenizer, epochs: int, folder: Path) -> None:
    graph = nnc.lora(quantized(weights, ":"), ["*_proj.weight"], rank=4, alpha=8)
    labels = graph.input("labels", ("batch", "length"), "int64")
    loss = cmd.softmax_crossentropy(ignore_index=IGNORED)(graph["logits"], labels)
    recipe = nnc.Recipe(
        graph,
        loss,
        cmd.adamw(rate=2e-3),
        list(samples(tokenizer)),
        epochs=epochs,
        batch_size=2,
        padding={"input_ids": 0, "labels": IGNORED},
    )
    nnc.train(recipe, folder, restart=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output", type=Path, default="build/pirate", metavar="FOLDER")
    arguments = parser.parse_args()
    try:
        weights, vocabulary = download()
        tokenizer = Tokenizer.from_file(vocabulary)
        train(weights, tokenizer, arguments.epochs, arguments.output)
        graph = quantized(weights, "-1")
        print("Without the adapters:")
        interview(graph, tokenizer)
        print("With them:")
        interview(nnc.load_lora(arguments.output / "adapters.safetensors", graph), tokenizer)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

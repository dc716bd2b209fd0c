"""Fine-tune MiniLM, read from ONNX, to tell who acts in a sentence: a person or an animal.

"The nurse followed the fox" and "The fox followed the nurse" differ only in word order, so
the whole encoder is trained along with a new head. It needs the same packages as rank_sentences.py.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
from rank_sentences import add_embedding, download, tokenize

import nnc
from nnc import cmd

PEOPLE = ["nurse", "farmer", "teacher", "pilot", "baker", "judge", "sailor", "painter"]
ANIMALS = ["fox", "horse", "goat", "wolf", "rabbit", "bear", "otter", "donkey"]
VERBS = ["followed", "watched", "chased", "woke", "startled", "ignored"]
BATCH = 16


def sentences(people: list[str], animals: list[str]) -> tuple[list[str], np.ndarray]:
    """Makes sentences with each pair in both orders. The label is 1 where the animal acts."""
    texts = []
    for person, animal, verb in itertools.product(people, animals, VERBS):
        texts += [f"The {person} {verb} the {animal}.", f"The {animal} {verb} the {person}."]
    return texts, np.arange(len(texts)) % 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("build/minilm"))
    arguments = parser.parse_args()

    try:
        model, vocabulary = download()
        graph = nnc.load(model)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))
    rng = np.random.default_rng(0)
    head = graph.parameter("head.weight", rng.standard_normal((384, 2), np.float32))
    graph.output("logits", graph.add(cmd.gemm(), [add_embedding(graph), head]))
    labels = graph.input("labels", ["batch_size"], "int64")
    loss = graph.add(cmd.softmax_crossentropy(), ["logits", labels], out="loss")

    # The held-out sentences have other people and other animals.
    held_texts, held_labels = sentences(PEOPLE[6:], ANIMALS[6:])
    held_out, predict = tokenize(vocabulary, held_texts), graph.compile(outputs=["logits"])

    def accuracy() -> float:
        return np.mean(predict.run(held_out)["logits"].numpy().argmax(1) == held_labels)

    before = accuracy()
    texts, answers = sentences(PEOPLE[:6], ANIMALS[:6])
    inputs = tokenize(vocabulary, texts) | {"labels": answers}
    trained = graph.select_parameters(exclude="embeddings.word_embeddings.*")
    step = graph.minimize(loss, cmd.adamw(rate=1e-4), trained).compile(outputs=[loss])
    losses = []
    for number in range(1, arguments.steps + 1):
        rows = rng.choice(len(texts), BATCH, replace=False)
        losses.append(step.run({name: x[rows] for name, x in inputs.items()})["loss"].item())
        if number % 5 == 0:
            print(f"step {number:3}  loss {np.mean(losses[-5:]):.3f}")
    print(f"held-out accuracy: {before:.0%} before, {accuracy():.0%} after")
    arguments.output.mkdir(parents=True, exist_ok=True)
    graph.save(arguments.output / "model.yaml")


if __name__ == "__main__":
    main()

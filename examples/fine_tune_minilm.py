"""Fine-tune MiniLM, read from ONNX, to tell who acts in a sentence: a person or an animal.

"The nurse followed the fox" and "The fox followed the nurse" differ only in word order, so
the whole encoder is trained along with a new head. The result is written as ONNX, and checked in
ONNX Runtime. It needs the packages of rank_sentences.py, and `pip install onnxruntime`.
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from pathlib import Path

import numpy as np
import onnxruntime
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


def classifier(model: str) -> nnc.Graph:
    """Adds a head and a loss to the encoder."""
    graph = nnc.load(model)
    weight = np.random.default_rng(0).standard_normal((384, 2), np.float32)
    head = graph.parameter("head.weight", weight)
    graph.output("logits", graph.add(cmd.gemm(), [add_embedding(graph), head]))
    labels = graph.input("labels", ["batch_size"], "int64")
    graph.output("loss", graph.add(cmd.softmax_crossentropy(), ["logits", labels]))
    return nnc.subgraph(graph, ["logits", "loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("build/minilm"))
    arguments = parser.parse_args()

    try:
        model, vocabulary = download()
        graph = classifier(model)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))

    # The held-out sentences have other people and other animals.
    held_texts, held_labels = sentences(PEOPLE[6:], ANIMALS[6:])
    held_out = tokenize(vocabulary, held_texts)
    before = graph.compile(outputs=["logits"]).run(held_out)["logits"].numpy()

    texts, answers = sentences(PEOPLE[:6], ANIMALS[:6])
    data = tokenize(vocabulary, texts) | {"labels": answers}
    optimizers = {
        "embeddings.word_embeddings.*": None,
        "head.*": cmd.adamw(rate=1e-2),
        "*.bias": cmd.adamw(rate=1e-4, decay=0),
        "*": cmd.adamw(rate=1e-4),
    }
    epochs = math.ceil(arguments.steps / (len(texts) // BATCH))
    recipe = nnc.Recipe(graph, "loss", optimizers, data, epochs=epochs, batch_size=BATCH)
    losses = []

    def on_step(step: int, loss: float) -> bool:
        losses.append(loss)
        if step % 5 == 0:
            print(f"step {step:3}  loss {np.mean(losses[-5:]):.3f}")
        return step == arguments.steps

    tuned = nnc.train(recipe, arguments.output, restart=True, quiet=True, on_step=on_step).model
    after = tuned.compile().run(held_out)["logits"].numpy()
    scores = (np.mean(logits.argmax(1) == held_labels) for logits in (before, after))
    print("held-out accuracy: {:.0%} before, {:.0%} after".format(*scores))

    tuned.save(path := arguments.output / "model.onnx")
    (deployed,) = onnxruntime.InferenceSession(path).run(["logits"], held_out)
    same = np.sum(deployed.argmax(1) == after.argmax(1))
    print(f"{path} in ONNX Runtime: {same} of {len(after)} answers are the same,", end=" ")
    print(f"and logits differ by at most {np.abs(deployed - after).max():.1e}")


if __name__ == "__main__":
    main()

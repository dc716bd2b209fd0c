"""Fine-tune the pretrained ResNet-18 on a folder of photos, or by default on the digits.

It needs `pip install huggingface_hub pillow`, and downloads the weights from huggingface.co once.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import numpy.typing as npt
from classify import HERE, download_weights
from PIL import Image

import nnc
from nnc import cmd

# The early layers find edges and textures, which suit any task.
FROZEN = ("conv1.*", "bn1.*", "layer1.*", "layer2.*")
DIGITS, DIGIT_SIDE = 600, 64

Samples = dict[str, npt.NDArray[np.generic]]


def read_digits(graph: nnc.Graph) -> Samples:
    """Returns some digits as small pictures, and sets the graph's preprocessing to that size."""
    stated = graph.preprocessing["image"].image
    graph.preprocess("image", image=stated | {"resize": DIGIT_SIDE, "crop": DIGIT_SIDE})
    with np.load(HERE / "digits" / "train.npz") as digits, TemporaryDirectory() as folder:
        for index, digit in enumerate(digits["image"][:DIGITS, 0]):
            Image.fromarray(15 * digit).save(Path(folder, f"{index}.png"))
        images, labels = nnc.read_input(graph, "image", folder), digits["label"][:DIGITS]
    return {"image": images, "label": labels}


def with_new_head(resnet: nnc.Graph, classes: int) -> nnc.Graph:
    g = nnc.subgraph(resnet, ["features"])
    weight = g.parameter("fc.weight", nnc.initialize("fc.weight", (classes, 512), "xavier"))
    bias = g.parameter("fc.bias", nnc.zeros(classes))
    g.output("logits", g.add(cmd.gemm(transpose_b=True), ["features", weight, bias]))
    g.add(cmd.softmax_crossentropy(), ["logits", g.input("label", ("batch",), "int64")], "loss")
    return g


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, help="has a subfolder for each class")
    parser.add_argument("--output", type=Path, default=Path("build/fine-tune"))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    try:
        resnet = nnc.load(HERE / "resnet18.yaml", weights=download_weights("resnet18"))
        data = arguments.photos or read_digits(resnet)
        # Until the recipe has found the folder's classes, the head has ImageNet's size.
        recipe = nnc.Recipe(
            with_new_head(resnet, 1000),
            "loss",
            cmd.adamw(rate=3e-3),
            data,
            epochs=arguments.epochs,
            validation=0.25,
            freeze=FROZEN,
        )
        classes = recipe.classes or list("0123456789")
        graph = with_new_head(resnet, len(classes))
        recipe = dataclasses.replace(
            recipe, graph=graph, schedule=nnc.schedules.cosine(recipe.steps)
        )
        nnc.train(recipe, arguments.output, device=arguments.device)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))
    print(f"saved {arguments.output / 'model.yaml'}, whose logits stand for: {', '.join(classes)}")


if __name__ == "__main__":
    main()

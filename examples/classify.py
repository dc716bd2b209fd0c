"""Print the five likeliest ImageNet classes of a photo.

It needs `pip install huggingface_hub pillow`, and downloads the weights from huggingface.co once.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import nnc

HERE = Path(__file__).parent
CHECKPOINTS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}


def download_weights(model: str) -> str:
    return hf_hub_download(CHECKPOINTS[model], "model.safetensors")


def download_labels() -> list[str]:
    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
    return [config["id2label"][str(index)] for index in range(len(config["id2label"]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=HERE / "china.jpg")
    parser.add_argument("--model", choices=CHECKPOINTS, default="resnet18")
    arguments = parser.parse_args()

    try:
        weights, labels = download_weights(arguments.model), download_labels()
        graph = nnc.load(HERE / f"{arguments.model}.yaml", weights=weights)
        image = nnc.read_input(graph, "image", arguments.photo)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))

    logits = graph.compile().run({"image": image})["logits"]
    probabilities = nnc.cmd.softmax()(logits).numpy()[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()

"""ResNet-18 as a module: load timm's checkpoint, compile it, and classify a photo.

It needs `pip install huggingface_hub pillow`, and downloads the weights from huggingface.co once.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import nnc
from nnc import cmd, nn

HERE = Path(__file__).parent


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: nnc.Tensor) -> nnc.Tensor:
        skip = self.downsample(x)
        y = cmd.relu()(self.bn1(self.conv1(x)))
        return cmd.relu()(self.bn2(self.conv2(y)) + skip)


class ResNet18(nn.Module):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = nn.Sequential(Residual(64, 64), Residual(64, 64))
        self.layer2 = nn.Sequential(Residual(64, 128, stride=2), Residual(128, 128))
        self.layer3 = nn.Sequential(Residual(128, 256, stride=2), Residual(256, 256))
        self.layer4 = nn.Sequential(Residual(256, 512, stride=2), Residual(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, image: nnc.Tensor) -> nnc.Tensor:
        x = self.maxpool(cmd.relu()(self.bn1(self.conv1(image))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))


def main() -> None:
    from classify import download_labels, download_weights

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=HERE / "china.jpg")
    arguments = parser.parse_args()

    net, graph = ResNet18().eval(), nnc.Graph()
    graph.output("logits", net(graph.input("image", ("batch", 3, "height", "width"))))
    statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    graph.preprocess("image", image={"resize": 235, "filter": "bicubic", "crop": 224, **statistics})
    try:
        net.load_state_dict(nnc.load_weights(download_weights("resnet18")))
        labels, image = download_labels(), nnc.read_input(graph, "image", arguments.photo)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))

    probabilities = cmd.softmax()(graph.compile().run({"image": image})["logits"]).numpy()[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()

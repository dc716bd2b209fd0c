"""Write an ONNX model as a graph file and safetensors, or a graph file as an ONNX model."""

from __future__ import annotations

import argparse

import nnc
from nnc.cli import graph_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    graph_file.add_arguments(parser)
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help="NAME.onnx, or a graph file NAME.yaml, whose weights go to NAME.safetensors",
    )
    parser.add_argument(
        "--merge-lora", action="store_true", help="add the graph's adapters to their weights first"
    )


def execute(arguments: argparse.Namespace) -> None:
    graph = graph_file.load(arguments)
    if arguments.merge_lora:
        graph = nnc.merge_lora(graph)
    graph.save(arguments.output)
    print(f"{arguments.output}: written ({graph_file.summary(graph)})")

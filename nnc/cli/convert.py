"""Write an ONNX model as a graph file and safetensors, which run without the onnx package."""

from __future__ import annotations

import argparse

from nnc.cli import graph_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    graph_file.add_arguments(parser)
    parser.add_argument(
        "output", metavar="OUTPUT.yaml", help="the graph file; its weights go to OUTPUT.safetensors"
    )


def execute(arguments: argparse.Namespace) -> None:
    graph = graph_file.load(arguments)
    graph.save(arguments.output)
    print(f"{arguments.output}: written ({graph_file.summary(graph)})")

"""The arguments of every subcommand that reads a graph file."""

from __future__ import annotations

import argparse

import nnc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a graph file, or an ONNX model")
    parser.add_argument(
        "--weights",
        metavar="FILE",
        help="a safetensors or npz file, or an index of shards, in place of the graph's own",
    )


def load(arguments: argparse.Namespace) -> nnc.Graph:
    return nnc.load(arguments.file, weights=arguments.weights)


def summary(graph: nnc.Graph) -> str:
    elements = sum(value.size for value in graph.parameters.values())
    return f"nodes: {len(graph.nodes):,}, parameter elements: {elements:,}"

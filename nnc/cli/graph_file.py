"""The arguments of every subcommand that reads a graph file."""

from __future__ import annotations

import argparse
import os

import nnc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a graph file, or an ONNX model")
    parser.add_argument(
        "--weights",
        metavar="FILE",
        help="a safetensors, npz or GGUF file, or an index of shards, in place of the graph's own",
    )
    parser.add_argument(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a value for one of the file's arguments, written as it would be in the file",
    )


def load(arguments: argparse.Namespace) -> nnc.Graph:
    return nnc.load(arguments.file, weights=arguments.weights, arguments=dict(arguments.set))


def load_recipe(arguments: argparse.Namespace) -> nnc.Recipe:
    return nnc.load_recipe(arguments.file, weights=arguments.weights, arguments=dict(arguments.set))


def summary(graph: nnc.Graph) -> str:
    elements = sum(graph[name].spec.size for name in graph.parameters)
    return f"nodes: {len(graph.nodes):,}, parameter elements: {elements:,}"


def _assignment(text: str) -> tuple[str, object]:
    from nnc.formats.yaml import document

    name, _, value = text.partition("=")
    if not (name.strip() and value.strip()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as layers=4, found {text!r}")
    try:
        # Parsing a list of one keeps `null`, which alone would count as an empty file.
        parsed = document.parse(os.fsencode(f"- {value}"), name)
    except nnc.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len(entries := parsed.as_list()) > 1:
        raise argparse.ArgumentTypeError(f"expected one value, found {value!r}")
    return name.strip(), entries[0]

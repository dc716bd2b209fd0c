"""Write a graph with smaller weights, and on sample inputs compare it with the original."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Mapping

import nnc
from nnc.cli import graph_file, input_files
from nnc.core.dtypes import Array

_FORMATS = ("float16", "bfloat16", "int8", "int4")
_BATCH = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    graph_file.add_arguments(parser)
    parser.add_argument(
        "output", metavar="OUTPUT.yaml", help="the graph file; its weights go to OUTPUT.safetensors"
    )
    parser.add_argument(
        "--to", choices=_FORMATS, default="int8", help="the weights' format (default: %(default)s)"
    )
    parser.add_argument(
        "--activations", choices=("bfloat16", "int8"), help="round the products' other operands too"
    )
    parser.add_argument("--group", type=int, metavar="N", help="how many weights share a scale")
    parser.add_argument(
        "--exclude",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="weights to leave as they are, such as 'head.*'",
    )
    input_files.add_arguments(parser)
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="round activations to int8, by ranges that are fixed from the inputs",
    )


def execute(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from nnc.quantization import report

    if arguments.weights in _FORMATS and not os.path.exists(arguments.weights):
        raise nnc.ParameterError(f"--weights takes a file: write --to {arguments.weights}")
    if arguments.calibrate and not arguments.input:
        raise nnc.ParameterError("--calibrate needs samples: give them with --input")
    graph = graph_file.load(arguments)
    feeds = _batches(graph, input_files.read(arguments, graph))
    # With `disable=None`, tqdm shows its bar only on a terminal.
    bar = functools.partial(tqdm, leave=False, disable=None)
    try:
        small = nnc.quantize(
            graph,
            arguments.to,
            arguments.activations or ("int8" if arguments.calibrate else None),
            arguments.group,
            arguments.exclude,
            bar(feeds, "calibrating", unit="batch") if arguments.calibrate else None,
            progress=functools.partial(bar, desc="quantising", unit="weight"),
        )
        comparison = report.compare(graph, small, feeds)
    except nnc.Error as error:
        raise error.within(arguments.file) from None
    small.save(arguments.output)
    print(f"{arguments.output}: written\n\n{comparison}")


def _batches(graph: nnc.Graph, samples: Mapping[str, Array]) -> list[Mapping[str, Array]]:
    """Splits the samples along their first axis, if all inputs have the same size for it."""
    sizes = {graph[name].shape[:1] for name in samples}
    counts = {array.shape[:1] for array in samples.values()}
    if len(sizes) != 1 or len(counts) != 1 or () in sizes | counts:
        return [samples] if samples else []
    ((size,),), ((count,),) = sizes, counts
    step = size if isinstance(size, int) else _BATCH
    # A graph with a fixed batch cannot take the samples that are left over.
    end = count - count % step if isinstance(size, int) and 0 < step < count else count
    starts = range(0, max(end, 1), max(step, 1))
    return [{name: x[start : start + step] for name, x in samples.items()} for start in starts]

"""Run a graph file on arrays, tables or pictures."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import nnc
from nnc.cli import graph_file, input_files
from nnc.core.dtypes import Array
from nnc.formats import files
from nnc.formats.data import arrays
from nnc.formats.data.casting import upcast_bfloat16

# NumPy prints only the corners of a larger array.
_MOST_PRINTED_ELEMENTS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    graph_file.add_arguments(parser)
    input_files.add_arguments(parser)
    parser.add_argument(
        "--output", type=_npz, metavar="FILE.npz", help="write the outputs instead of printing them"
    )
    parser.add_argument(
        "--fetch",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="any symbols, in place of the graph's outputs",
    )
    parser.add_argument(
        "--find-nan", action="store_true", help="fail at the first node that makes a NaN"
    )
    parser.add_argument("--device", default="cpu", help="where to run (default: %(default)s)")


def execute(arguments: argparse.Namespace) -> None:
    graph = graph_file.load(arguments)
    inputs = input_files.read(arguments, graph)
    try:
        if arguments.find_nan:
            as_written = graph.compile(arguments.device, arguments.fetch, optimize=False)
            if found := nnc.find_nan(as_written, inputs):
                raise nnc.Error(found)
        results = graph.compile(arguments.device, arguments.fetch).run(inputs)
    except nnc.Error as error:
        raise error.within(arguments.file) from None
    outputs = {name: result.to("cpu").numpy() for name, result in results.items()}
    if arguments.output:
        files.atomic_write(arguments.output, lambda draft: arrays.write_npz(draft, outputs))
        return
    for name, result in results.items():
        print(f"{name}: {result.layout.spec}")
        print(_summary(upcast_bfloat16(outputs[name])))


def _npz(text: str) -> Path:
    if not arrays.is_npz(Path(text)):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .npz, found {text!r}")
    return Path(text)


def _summary(array: Array) -> str:
    text = np.array2string(array, precision=6, separator=", ", threshold=_MOST_PRINTED_ELEMENTS)
    if array.size > _MOST_PRINTED_ELEMENTS:
        with np.errstate(all="ignore"):
            mean = array.mean(dtype=np.float64)
        text += f"\nmin {array.min():.6g}, mean {mean:.6g}, max {array.max():.6g}"
    return text

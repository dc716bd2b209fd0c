"""Run a graph file on arrays."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nnc
from nnc.cli import graph_file
from nnc.core.dtypes import Array
from nnc.core.errors import suggestion
from nnc.formats import arrays, files

# NumPy prints only the corners of a larger array.
_MOST_PRINTED_ELEMENTS = 200


class _Source(NamedTuple):
    name: str | None
    """None for an npz file that holds inputs under their own names."""
    path: Path


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=_source,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=FILE",
        help="an input, in an npy or npz file; FILE.npz alone gives every input that it holds",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    graph_file.add_arguments(parser)
    add_input_arguments(parser)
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
    inputs = read_inputs(arguments.input, graph)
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
        files.write_whole(arguments.output, lambda draft: arrays.write_npz(draft, outputs))
        return
    for name, result in results.items():
        print(f"{name}: {result.layout.spec}")
        print(_summary(arrays.widened(outputs[name])))


def _source(text: str) -> _Source:
    name, sign, path = text.partition("=")
    if name and path:
        return _Source(name, Path(path))
    if not sign and arrays.is_npz(Path(text)):
        return _Source(None, Path(text))
    raise argparse.ArgumentTypeError(f"expected NAME=FILE or FILE.npz, found {text!r}")


def _npz(text: str) -> Path:
    if not arrays.is_npz(Path(text)):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .npz, found {text!r}")
    return Path(text)


def read_inputs(sources: Sequence[_Source], graph: nnc.Graph) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    for source in sources:
        for name, array in _read(source, graph.inputs):
            if name in inputs:
                raise nnc.GraphError(f"{source.path}: input {name!r} is given twice")
            try:
                inputs[name] = arrays.converted(array, graph.inputs[name].dtype)
            except nnc.Error as error:
                raise error.within(f"{source.path}: input {name!r}") from None
    return inputs


def _read(source: _Source, wanted: Mapping[str, object]) -> Iterator[tuple[str, Array]]:
    name, path = source
    if name is None:
        with arrays.open_arrays(path) as held:
            if not (found := [key for key in wanted if key in held]):
                names = " or ".join(wanted)
                raise nnc.FileError(f"{path}: expected an array called {names}, found {list(held)}")
            yield from ((key, held[key]) for key in found)
    elif name in wanted:
        yield name, arrays.read_array(path, name)
    else:
        raise nnc.GraphError(f"{path}: the graph has no input {name!r}{suggestion(name, wanted)}")


def _summary(array: Array) -> str:
    text = np.array2string(array, precision=6, separator=", ", threshold=_MOST_PRINTED_ELEMENTS)
    if array.size > _MOST_PRINTED_ELEMENTS:
        with np.errstate(all="ignore"):
            mean = array.mean(dtype=np.float64)
        text += f"\nmin {array.min():.6g}, mean {mean:.6g}, max {array.max():.6g}"
    return text

"""Draws graphs in the DOT language, and as SVG through Graphviz."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nnc.core.errors import Error, printable
from nnc.inspection import text

if TYPE_CHECKING:
    from nnc.inspection.description import Description

_LONGEST_LINE = 120
_STYLE = (
    'node [shape=box, style="rounded,filled", fillcolor="#f4f4f4", fontname=Helvetica]',
    'edge [color="#606060", fontname=Helvetica, fontsize=11]',
)
_INPUT, _OUTPUT = 'fillcolor="#d6e8fa"', 'fillcolor="#d9f0d3"'
_STATE = 'fillcolor="#fbe8c8"'
# An update leads back to its state, and must not pull that box down below the nodes that read it.
_UPDATE = "style=dashed, constraint=false"
# Graphviz reads escapes such as \N, and HTML entities, even in plain labels.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def dot(description: Description) -> str:
    statements = (f"  {statement};\n" for statement in (*_STYLE, *_statements(description)))
    return f"digraph nnc {{\n{''.join(statements)}}}\n"


def svg(source: str) -> str:
    if not (program := shutil.which("dot")):
        raise Error("an SVG drawing needs Graphviz's `dot` on the PATH: install it, or ask for DOT")
    try:
        done = subprocess.run([program, "-Tsvg"], input=source.encode(), capture_output=True)
    except OSError as error:
        raise Error(f"cannot start Graphviz: {error}") from None
    if done.returncode:
        raise Error(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode()


def _statements(description: Description) -> Iterator[str]:
    """Yields boxes and edges. Boxes are numbered, so users' names appear only in labels."""
    edges: dict[str, tuple[str, str]] = {}  # each symbol's box, and the label of its edges
    for index, (name, spec) in enumerate(description.inputs.items()):
        edges[name] = f"input{index}", _label(str(spec))
        yield f"input{index} [{_label(name)}, {_INPUT}]"
    for index, (name, spec) in enumerate(description.states.items()):
        edges[name] = f"state{index}", _label(str(spec))
        yield f"state{index} [{_label(name)}, {_STATE}]"

    def edge_into(name: str, box: str, *style: str) -> Iterator[str]:
        if name in edges:
            yield f"{edges[name][0]} -> {box} [{', '.join([edges[name][1], *style])}]"

    for index, node in enumerate(description.nodes):
        lines = (node.command, *text.abridged(node.covers), *text.abridged(node.weights))
        yield f"node{index} [{_label(*lines)}]"
        for source in node.inputs:
            yield from edge_into(source, f"node{index}")
        edges |= {name: (f"node{index}", _label(str(spec))) for name, spec in node.outputs.items()}
    for index, (name, source) in enumerate(description.outputs.items()):
        yield f"output{index} [{_label(name)}, {_OUTPUT}]"
        yield from edge_into(source, f"output{index}")
    for name, source in description.updates.items():
        yield from edge_into(source, edges[name][0], _UPDATE)


def _label(*lines: str) -> str:
    shown = (printable(line) for line in lines if line)
    cut = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…" for line in shown)
    return 'label="{}"'.format("\\n".join(line.translate(_ESCAPES) for line in cut))

"""Draws graphs in the DOT language, and as SVG through Graphviz."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nnc.core.errors import Error, printable
from nnc.inspection import text

if TYPE_CHECKING:
    from nnc.inspection.description import Description, NodeFacts

_LONGEST_LINE = 120
_STYLE = (
    'node [shape=box, style="rounded,filled", fillcolor="#f4f4f4", fontname=Helvetica]',
    'edge [color="#606060", fontname=Helvetica, fontsize=11]',
)
_INPUT, _OUTPUT = 'fillcolor="#d6e8fa"', 'fillcolor="#d9f0d3"'
_STATE = 'fillcolor="#fbe8c8"'
# An update leads back to its state, and must not pull that box down below the nodes that read it.
_UPDATE = "style=dashed, constraint=false"
_BODY, _RESULT = "style=rounded; fontname=Helvetica", "style=dotted"
# Each symbol's box, and the label of its edges.
_Edges = dict[str, tuple[str, str]]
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
    edges: _Edges = {}
    for index, (name, spec) in enumerate(description.inputs.items()):
        edges[name] = f"input{index}", _label(str(spec))
        yield f"input{index} [{_label(name)}, {_INPUT}]"
    for index, (name, spec) in enumerate(description.states.items()):
        edges[name] = f"state{index}", _label(str(spec))
        yield f"state{index} [{_label(name)}, {_STATE}]"

    for statements in _nodes(description.nodes, "node", edges):
        yield from statements
    for index, (name, source) in enumerate(description.outputs.items()):
        yield f"output{index} [{_label(name)}, {_OUTPUT}]"
        yield from _edge(edges, source, f"output{index}")
    for name, source in description.updates.items():
        yield from _edge(edges, source, edges[name][0], _UPDATE)


def _nodes(nodes: Sequence[NodeFacts], stem: str, edges: _Edges) -> tuple[list[str], list[str]]:
    """Returns boxes and edges apart, since an edge inside a cluster would pull its source in."""
    boxes, arrows = [], []
    for index, node in enumerate(nodes):
        box = f"{stem}{index}"
        lines = (node.command, *text.abridged(node.covers), *text.abridged(node.weights))
        boxes.append(f"{box} [{_label(*lines)}]")
        arrows += [edge for source in node.inputs for edge in _edge(edges, source, box)]
        for number, body in enumerate(node.bodies):
            prefix, own = f"{box}_{number}_", dict(edges)
            cluster = [_label(f"{node.name} {body.role}"), _BODY]
            for position, (name, spec) in enumerate(body.arguments.items()):
                own[name] = f"{prefix}argument{position}", _label(str(spec))
                cluster.append(f"{own[name][0]} [{_label(name)}, {_INPUT}]")
            inner_boxes, inner_arrows = _nodes(body.nodes, prefix, own)
            boxes.append(f"subgraph cluster_{prefix} {{ {'; '.join(cluster + inner_boxes)} }}")
            arrows += inner_arrows
            arrows += [edge for name in body.results for edge in _edge(own, name, box, _RESULT)]
        edges |= {name: (box, _label(str(spec))) for name, spec in node.outputs.items()}
    return boxes, arrows


def _edge(edges: _Edges, name: str, box: str, *style: str) -> Iterator[str]:
    if name in edges:
        yield f"{edges[name][0]} -> {box} [{', '.join([edges[name][1], *style])}]"


def _label(*lines: str) -> str:
    shown = (printable(line) for line in lines if line)
    cut = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…" for line in shown)
    return 'label="{}"'.format("\\n".join(line.translate(_ESCAPES) for line in cut))

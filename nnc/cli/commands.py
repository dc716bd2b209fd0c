"""List the commands with their backends and dtypes, or describe one."""

from __future__ import annotations

import argparse
import inspect
import sys
from collections.abc import Collection, Iterable

from nnc.backends.base import backend_names, named_backend
from nnc.commands.framework import registry, slots
from nnc.commands.framework.base import Forward
from nnc.commands.framework.slots import Slot
from nnc.core.dtypes import EVERY_DTYPE, FLOATS, INTEGERS, NUMBERS, DType
from nnc.core.errors import Error
from nnc.inspection import text

_GROUPS = {FLOATS: "floats", INTEGERS: "integers", NUMBERS: "floats, integers", EVERY_DTYPE: "all"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the command to describe")


def execute(arguments: argparse.Namespace) -> None:
    if arguments.name is None:
        print(text.table(support_table(loadable())))
        return
    declaration = registry.declaration_of(arguments.name)
    print(signature(declaration), description(declaration), sep="\n\n", end="\n\n")
    header, row = support_table([declaration])
    print(text.table([*slot_layouts(declaration).items(), *zip(header[1:], row[1:], strict=True)]))


def signature(declaration: type[Forward]) -> str:
    parameters = (
        name if default is inspect.Parameter.empty else f"{name}={default!r}"
        for name, (_, default) in declaration.parameters.items()
    )
    return f"{declaration.name}({', '.join(parameters)})"


def description(declaration: type[Forward]) -> str:
    return inspect.cleandoc(declaration.__doc__ or "It has no description.")


def slot_layouts(declaration: type[Forward]) -> dict[str, str]:
    """Formats the operands of each direction in their positions, with `_` for an unused one."""
    inputs, outputs = slots.parse(declaration.inputs), slots.parse(declaration.outputs)
    layouts = {"forward": _arrow(inputs, outputs)}
    if declaration.backward_reads is not None:
        dinputs, doutputs = (
            [Slot(f"d{slot.name}", variadic=slot.variadic) for slot in side]
            for side in (inputs, outputs)
        )
        read = {slot.name: slot for slot in slots.parse(declaration.backward_reads)}
        fixed = {f"d{slot.name}" for slot in slots.parse(declaration.no_gradient)}
        layouts["backward"] = _arrow(
            [read.get(slot.name) for slot in (*doutputs, *inputs, *outputs)],
            [None if slot.name in fixed else slot for slot in dinputs],
        )
    return layouts


def support_table(declarations: Collection[type[Forward]]) -> list[list[str]]:
    """Returns a header, then each command's dtypes and the directions that each backend runs."""
    backends = list(map(named_backend, backend_names()))
    rows = [["command", "dtypes", *(backend.name for backend in backends)]]
    for declaration in declarations:
        dtypes = tuple(dtype for dtype in DType if dtype in declaration.accepted_dtypes)
        row = [declaration.name, _GROUPS.get(dtypes) or ", ".join(dtypes) or "unknown"]
        for backend in backends:
            directions = (("forward", False), ("backward", True))
            found = [name for name, back in directions if backend.supports(declaration, back)]
            row.append(", ".join(found) or "no")
        rows.append(row)
    return rows


def loadable() -> list[type[Forward]]:
    """Returns the commands that load. A broken package is reported, and hides no others."""
    declarations = []
    for name in registry.known_names():
        try:
            declarations.append(registry.declaration_of(name))
        except Error as error:
            print(error, file=sys.stderr)
    return declarations


def _arrow(*sides: Iterable[Slot | None]) -> str:
    texts = []
    for side in map(list, sides):
        while side and side[-1] is None:
            side.pop()
        texts.append(", ".join(str(slot or "_") for slot in side))
    return " -> ".join(texts).strip()

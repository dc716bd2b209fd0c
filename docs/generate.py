"""Rewrites the end of commands.md from the declarations: `python -m docs.generate`."""

import itertools
import re
from pathlib import Path

from nnc.cli import commands
from nnc.commands.framework.base import Forward, is_built_in
from nnc.commands.framework.registry import registered
from nnc.formats.files import atomic_write

PAGE = Path(__file__).with_name("commands.md")
MARK = "<!-- `python -m docs.generate` writes the rest of this page from the declarations. -->\n"


def current_page() -> str:
    conventions = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    declarations = [registered[name] for name in sorted(registered)]
    declarations = list(filter(is_built_in, declarations))
    header, *rows = commands.support_table(declarations)
    table = [header, ["---"] * len(header), *([f"[`{n}`](#{n})", *rest] for n, *rest in rows)]
    blocks = ["## Backends and dtypes", "\n".join(f"| {' | '.join(row)} |" for row in table)]
    for family, members in itertools.groupby(sorted(declarations, key=_family), _family):
        blocks += [f"## Family: {family}", *map(_entry, members)]
    return conventions + MARK + "\n" + "\n\n".join(blocks) + "\n"


def _family(declaration: type[Forward]) -> str:
    return declaration.__module__.rpartition(".")[2]


def _entry(declaration: type[Forward]) -> str:
    layouts = commands.slot_layouts(declaration)
    summary = [commands.signature(declaration), *(f"{k + ':':10}{v}" for k, v in layouts.items())]
    # Outside code, the star of [C, *spatial] would start emphasis.
    text = re.sub(r"(`[^`]*`)|\*", lambda m: m[1] or r"\*", commands.description(declaration))
    return "\n".join([f"### {declaration.name}", "", "```text", *summary, "```", "", text])


if __name__ == "__main__":
    atomic_write(PAGE, lambda draft: draft.write_bytes(current_page().encode()))

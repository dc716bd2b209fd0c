"""Runs the examples on a page of the manual, from top to bottom, in the current folder.

A block whose first line is a comment with a file's name is saved under that name, for later blocks.
One that cannot run in a test says why in a comment above it, `<!-- Not run by the tests: ... -->`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from typing import NamedTuple

import yaml

import nnc
from nnc.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]
_BLOCK = re.compile(
    r"(?P<excuse>^<!-- Not run by the tests: [^\n]+ -->\n)?"
    r"(?:^(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n"
    r"(?P<fenced>.*?)^(?P=indent)(?P=fence)$"
    r"|(?<=\n\n)(?P<indented>(?:    [^\n]*\n)+))",
    re.MULTILINE | re.DOTALL,
)
# Building and installing take minutes, and CI does both. Here a target only has to exist.
_WITHOUT_BUILDS = f"""
    make() {{ command make --dry-run -C {shlex.quote(str(ROOT))} "$@"; }}
    pip() {{ test "$1" = install; }}
"""


class Block(NamedTuple):
    language: str
    text: str
    line: int
    is_excused: bool


def blocks_of(page):
    """The page's code. An indented block, which has no language, counts as shell commands."""
    markdown = (ROOT / page).read_text("utf-8")
    for match in _BLOCK.finditer(markdown):
        part, language = ("indented", "sh") if match["indented"] else ("fenced", match["language"])
        line = markdown.count("\n", 0, match.start(part))
        yield Block(language, textwrap.dedent(match[part]), line, bool(match["excuse"]))


def run_examples(page, only=None):
    names = {"__name__": __name__}
    for block in blocks_of(page):
        if block.is_excused or only not in (None, block.language):
            continue
        if name := re.match(r"(?:#|//) (\w+\.\w+)\n", block.text):
            Path(name[1]).write_text(block.text, "utf-8")
        match block.language:
            case "python":
                exec(compile("\n" * block.line + block.text, ROOT / page, "exec"), names)
            case "sh":
                for line in block.text.replace("\\\n", "").splitlines():
                    _run_command(line)
            case "yaml":
                _run_graph_file(block.text)
            case "toml":
                tomllib.loads(block.text)
            case "c":
                assert name, f"{page}:{block.line}: name the file, and show how to compile it"
            case other:
                assert other == "text", f"{page}:{block.line}: no test runs the language {other!r}"


def _run_command(line):
    words = shlex.split(line, comments=True)
    if words[:1] == ["nnc"]:  # in this process, which saves starting Python
        if not line.endswith(".svg") or shutil.which("dot"):
            assert main(words[1:]) == 0, line
        return
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", _WITHOUT_BUILDS + line], env=environment, check=True)


def _run_graph_file(text):
    """A part of a file is completed: by digits.yaml if it is about training, else by nothing."""
    sections, path = yaml.safe_load(text) or {}, Path("examples/shown.yaml")
    if "nnc" in sections:
        path.write_text(text, "utf-8")
        assert nnc.profile(nnc.load(path), runs=1).nodes
    elif "train" in sections:
        whole = yaml.safe_load(path.with_name("digits.yaml").read_text("utf-8"))
        whole |= {key: whole[key] | entries for key, entries in sections.items()}
        path.write_text(yaml.safe_dump(whole, sort_keys=False), "utf-8")
        assert main(["profile", str(path), "--train", "--runs=1"]) == 0
    else:
        path.write_text(f"nnc: 1\n{text}outputs: []", "utf-8")
        nnc.load(path)

"""What a build from source tells its user, and what the package says about itself."""

import os
import pty
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import nnc

ROOT = Path(__file__).parents[2]
# Answers the build's question about its macros, and then fails at once.
BROKEN_COMPILER = """#!/bin/sh
case "$*" in *-dD*) ;; *) exit 1 ;; esac
"""


def build(folder, compiler, prelude="", **options):
    """Runs setup.py after `prelude`, and returns what it printed before it failed."""
    program = f"import runpy, sysconfig\n{prelude}\nrunpy.run_path('setup.py')"
    command = [sys.executable, "-c", program, "--quiet", "build_ext", "-b", folder, "-t", folder]
    settings = os.environ | {"CC": str(compiler), "NNC_BUILD_DIR": str(folder)}
    options |= {"capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run(command, cwd=ROOT, env=settings, **options)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [
        ("", "needs a C compiler, and `no-such-compiler` could not be run"),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "free-threaded Python"),
        ("sysconfig.get_path = lambda *args, **options: 'nowhere'", "needs Python's C headers"),
    ],
    ids=["compiler", "free-threaded", "headers"],
)
def test_what_is_missing_gets_one_sentence(prelude, cause, tmp_path):
    (sentence,) = build(tmp_path, "no-such-compiler", prelude).splitlines()
    assert cause in sentence


def test_a_build_says_that_it_compiles_even_when_pip_hides_its_output(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(BROKEN_COMPILER)
    compiler.chmod(0o755)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal):
        take = f"import fcntl, termios; fcntl.ioctl({terminal}, termios.TIOCSCTTY, 0)"
        printed = build(tmp_path, compiler, take, pass_fds=[terminal])
        os.set_blocking(screen, False)
        assert b"Compiling nnc's C code" in shown.read(1000)
    assert printed.startswith("Compiling nnc's C code")


def test_the_version_is_the_same_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    newest = re.search(r"(?m)^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    assert project["version"] == newest == nnc.__version__


def test_nothing_says_to_install_the_name_from_an_index():
    """No index has nnc, so the name would find nothing there, or a stranger's package."""
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]
    for folder in ("nnc", "backends", "commands", "examples"):
        files += (ROOT / folder).rglob("*.py")
    by_name = re.compile(r"""(install|add)\s+["']?nnc([-_]graph)?(\[|["'`]|$)""", re.MULTILINE)
    assert [file for file in files if by_name.search(file.read_text("utf-8"))] == []

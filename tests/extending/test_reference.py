"""`nnc commands` and the command reference say what the declarations do."""

import pytest

from docs import generate
from nnc import extend
from nnc.cli import main
from nnc.commands.framework.probing import accepted_dtypes
from nnc.commands.framework.registry import registered
from tests.promises.process import run_python
from tests.samples import SAMPLES


def test_the_reference_is_current():
    is_current = generate.PAGE.read_text(encoding="utf-8") == generate.current_page()
    assert is_current, "docs/commands.md is out of date: run `python -m docs.generate`"


def test_derived_dtypes_are_those_that_the_samples_run():
    derived = {name: set(accepted_dtypes(registered[name]) or ()) for name in SAMPLES}
    assert derived == {name: set(record.dtypes) for name, record in SAMPLES.items()}


def printed(capsys, *arguments):
    assert main(["commands", *arguments]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("gemm", "gemm(transpose_a=False, transpose_b=False)"),
        ("gemm", "forward a, b, bias? -> y"),
        ("scalar_mul", "scalar_mul(alpha)"),
        ("relu", "backward dy, _, y -> dx"),
        ("index_select", "backward dy, _, indices -> dx"),
        ("dropout", "backward dy, _, _, _, mask -> dx"),
        ("add", "dtypes floats, integers"),
        ("argmax", "cuda forward"),
    ],
)
def test_one_command(capsys, name, line):
    assert line in printed(capsys, name)


def test_an_unknown_command(capsys):
    assert main(["commands", "gem"]) == 1
    assert "did you mean 'gemm'?" in capsys.readouterr().err


def test_the_list_has_registered_commands(capsys, power):
    header, *rows = printed(capsys)
    assert header == "command dtypes cpu cuda reference"
    assert [row.split()[0] for row in rows] == sorted(registered)
    assert "power floats forward, backward no forward, backward" in rows


def test_dtypes_that_cannot_be_derived(capsys):
    @extend.register
    class picky(extend.Forward):
        def infer(self, x):
            return extend.Spec(x.shape[5], x.dtype)

    assert "dtypes unknown" in printed(capsys, "picky")


def test_cuda_is_not_started():
    lines = run_python("""
        import subprocess
        from nnc.backends.libraries import SharedLibrary
        from nnc.cli import main

        def open_library(self, path, variant="", original=SharedLibrary.__init__):
            assert "_native" in str(path), path
            original(self, path, variant)

        SharedLibrary.__init__, subprocess.Popen = open_library, None
        main(["commands", "relu"])
    """).splitlines()
    assert lines[-2].split() == ["cuda", "forward,", "backward"]

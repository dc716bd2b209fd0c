"""`nnc commands` and the command reference say what the declarations do."""

import pytest

import nnc
from docs import generate
from nnc import extend
from nnc.cli import main
from nnc.commands.framework.registry import registered
from tests.promises.process import run_python
from tests.samples import SAMPLES


def test_the_reference_is_current():
    is_current = generate.PAGE.read_text(encoding="utf-8") == generate.current_page()
    assert is_current, "docs/commands.md is out of date: run `python -m docs.generate`"


def test_declared_dtypes_are_those_that_the_samples_run():
    """The tests of the commands run these dtypes, and see that all others are refused."""
    declared = {name: set(registered[name].accepted_dtypes) for name in SAMPLES}
    assert declared == {name: set(record.dtypes) for name, record in SAMPLES.items()}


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
    assert "power unknown forward, backward no forward, backward" in rows


def test_another_package_declares_its_dtypes(capsys):
    @extend.register
    class picky(extend.Forward):
        accepted_dtypes = ("int8", "float32")

        def infer(self, x):
            return extend.Spec(x.shape, extend.common_dtype(self.accepted_dtypes, x=x))

    assert "dtypes float32, int8" in printed(capsys, "picky")
    with pytest.raises(nnc.DTypeError, match="x must be int8 or float32, found float64"):
        picky()(nnc.zeros(2, "float64"))


@pytest.mark.parametrize("declared", ["float32", ["float33"], None])
def test_misspelt_dtypes_are_refused(declared):
    class picky(extend.Forward):
        accepted_dtypes = declared

        def infer(self, x):
            return x

    with pytest.raises(nnc.ParameterError, match="accepted_dtypes must be a list of dtypes"):
        extend.register(picky)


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

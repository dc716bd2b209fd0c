"""Programs and files that worked with the last release still do. Additions are free."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.training.recipe_digests import identify
from tests.compatibility import recipes
from tests.compatibility.interface import interface
from tests.training.outcome import log

HERE = Path(__file__).parent


def parameters(signature):
    """Splits a signature's text into the positional parameters and the keyword-only ones."""
    spelled = re.findall(r"(?:\([^()]*\)|[^,()])+", signature[1:-1])
    spelled = [each.strip() for each in spelled]
    end = next((i for i, each in enumerate(spelled) if each.startswith("*")), len(spelled))
    return spelled[:end], [each for each in spelled[end:] if each != "*"]


def accepts_every_call(old, new):
    (old_positional, old_named), (positional, named) = parameters(old), parameters(new)

    def keeps(before, now):
        return now == before or now.startswith(f"{before}=")

    added = [*positional[len(old_positional) :], *named]
    return (
        len(positional) >= len(old_positional)
        and all(map(keeps, old_positional, positional))
        and all(any(keeps(before, now) for now in added) for before in old_named)
        and all("=" in now or now.startswith("*") or now in old_named for now in added)
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("(a, b=(1, 2), *, c=3)", True),
        ("(a=0, b=(1, 2), d=4, *, e=5, c=3, **more)", True),
        ("(a, b=(1, 2), c=3)", True),
        ("(a, b=(1, 2))", False),
        ("(a, b=(1, 3), *, c=3)", False),
        ("(x, b=(1, 2), *, c=3)", False),
        ("(a, d=4, b=(1, 2), *, c=3)", False),
        ("(a, *, b=(1, 2), c=3)", False),
        ("(a, b=(1, 2), *, c=3, d)", False),
    ],
)
def test_what_counts_as_a_break(new, accepted):
    assert accepts_every_call("(a, b=(1, 2), *, c=3)", new) == accepted


def test_every_released_name_and_signature_remains():
    current, broken = interface(), []
    for line in (HERE / "released.txt").read_text("utf-8").splitlines():
        name, _, old = line.partition(" ")
        if name not in current or (old and not accepts_every_call(old, current[name])):
            broken.append(f"{line} is now {current.get(name, 'gone')}")
    assert not broken


def test_a_graph_saved_in_format_1_gives_the_same_results():
    """The graph has every command of its release, each kind of view, and backward nodes."""
    graph = nnc.load(HERE / "format-1" / "graph.yaml")
    with np.load(HERE / "format-1" / "values.npz") as values:
        found = graph.compile().run({name: values[name] for name in graph.inputs})
        assert set(found) == set(values) - set(graph.inputs)
        for name, result in found.items():
            np.testing.assert_allclose(result, values[name], 1e-9, 1e-10, err_msg=name, strict=True)


def test_released_methods_of_commands():
    assert cmd.transpose(0, 2).axes(3) == (2, 1, 0)
    assert cmd.format_transform("nchw", "nhwc").axes(4) == (0, 2, 3, 1)
    for mode, position in (("nearest", 1.5), ("nearest_exact", 1.75), ("linear", 1.25)):
        ((axis, found),) = cmd.upsample(scale=2, mode=mode).samplings((1, 1, 4), (1, 1, 8)).items()
        assert (axis, found.inputs, found.outputs, found.blends) == (2, 4, 8, mode == "linear")
        assert (3 * found.step + found.shift) / found.divisor == position


@pytest.mark.parametrize("name", recipes.DERIVATIONS)
def test_a_version_1_checkpoint_resumes_whatever_its_sizes_simplify_to(name, tmp_path, capsys):
    out, stored = tmp_path / "out", HERE / "checkpoints-1"
    out.mkdir()
    shutil.copy(stored / f"{name}.safetensors", out / "checkpoint.safetensors")
    shutil.copy(stored / f"{name}.csv", tmp_path / "log.csv")
    nnc.train(recipes.recipe(name), out)
    assert "after step 2 of 6" in capsys.readouterr().out
    found, expected = ([row["loss"] for row in log(folder)] for folder in (out, tmp_path))
    assert found == pytest.approx(expected, rel=1e-4)
    with pytest.raises(nnc.FileError, match="it differs in its graph"):
        nnc.train(recipes.recipe(name, cmd.sigmoid), out)


@pytest.mark.parametrize("name", recipes.FITTED)
def test_a_version_2_checkpoint_resumes_whichever_size_two_operands_fit(name, tmp_path, capsys):
    out, stored = tmp_path / "out", HERE / "checkpoints-2"
    out.mkdir()
    shutil.copy(stored / f"{name}.safetensors", out / "checkpoint.safetensors")
    shutil.copy(stored / f"{name}.csv", tmp_path / "log.csv")
    nnc.train(recipes.recipe(name), out)
    assert "after step 2 of 6" in capsys.readouterr().out
    found, expected = ([row["loss"] for row in log(folder)] for folder in (out, tmp_path))
    assert found == pytest.approx(expected, rel=1e-4)
    shutil.copy(stored / f"{name}.safetensors", out / "checkpoint.safetensors")
    other = recipes.recipe(name)
    other.graph.assign("scale", [0.25])
    with pytest.raises(nnc.FileError, match="it differs in its starting weights"):
        nnc.train(other, out)


def test_a_checkpoint_knows_a_size_by_its_values_and_not_its_text():
    def identity(size):
        g = nnc.Graph()
        y = g.output("y", g.input("x", ("batch", "n")).view(("batch", size)))
        loss = g.add(cmd.reduce_sum(), [y])
        return identify(nnc.Recipe(g, loss, cmd.sgd(0.1), {"x": np.ones((2, 8))}))["graph"]

    assert identity("n//2//2") == identity("n//4") == identity("min(n, n//4)")
    assert len(set(map(identity, ["n//4", "(n + 1)//4", "min(n//4, 512)", "batch//4"]))) == 4

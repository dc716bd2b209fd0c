"""Programs and files that worked with the last release still do. Additions are free."""

import re
from pathlib import Path

import numpy as np
import pytest

import nnc
from tests.compatibility.interface import interface

HERE = Path(__file__).parent


def parameters(signature):
    """Those that a call can give by position, and the others, as they are spelled."""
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
    """It has every command of its release, each kind of view, and backward nodes."""
    graph = nnc.load(HERE / "format-1" / "graph.yaml")
    with np.load(HERE / "format-1" / "values.npz") as values:
        found = graph.compile().run({name: values[name] for name in graph.inputs})
        assert set(found) == set(values) - set(graph.inputs)
        for name, result in found.items():
            np.testing.assert_allclose(result, values[name], 1e-9, 1e-10, err_msg=name, strict=True)

"""Parameters that can be assigned, but are trained only on request."""

import pickle

import numpy as np
import pytest

import nnc
from nnc import cmd


def power():
    g = nnc.Graph()
    base = g.parameter("layer.base", np.float32([3]))
    exponent = g.parameter("layer.exponent", np.float32([2]), trainable=False)
    g.output("y", g.add(cmd.pow(), [base, exponent]))
    return g


def saved(g, folder):
    g.save(folder / "g.yaml")
    return nnc.load(folder / "g.yaml")


@pytest.mark.parametrize(
    "copy",
    [
        lambda g, _: g,
        lambda g, _: pickle.loads(pickle.dumps(g)),
        lambda g, _: nnc.subgraph(g, "y"),
        saved,
    ],
)
def test_a_buffer_is_assigned_but_not_trained(copy, tmp_path):
    g = copy(power(), tmp_path)
    g.minimize("y", cmd.sgd(0.25)).compile().run()
    assert [value.item() for value in g.parameters.values()] == [1.5, 2]
    g.assign("layer.exponent", [1])
    assert g.compile().run()["y"].item() == pytest.approx(1.5)


def test_naming_a_buffer_trains_it():
    g = power()
    g.minimize("y", cmd.sgd(0.1), wrt="layer.exponent").compile().run()
    assert g.parameters["layer.exponent"].item() == pytest.approx(2 - 0.9 * np.log(3))


def test_patterns_pass_over_buffers_unless_they_ask_for_them():
    def selected(*patterns, **options):
        return [symbol.name for symbol in power().select_parameters(*patterns, **options)]

    assert selected() == selected("layer.*") == ["layer.base"]
    assert selected("*.exponent") == selected("layer.exponent") == ["layer.exponent"]
    assert selected("layer.*", buffers=True) == ["layer.base", "layer.exponent"]
    assert selected("*.exponent", exclude="layer.*") == []

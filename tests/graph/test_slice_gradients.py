"""The gradients of many parts of one tensor cost as much as the parts, not as many wholes."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import noise, results, total
from tests.targets import read

PARTS = {
    "rows": lambda x, t: x[t],
    "columns": lambda x, t: x.permute(1, 0, 2)[:, t],
    "reshaped": lambda x, t: x.reshape(-1, x.shape[1] * 4)[t],
    "overlapping": lambda x, t: x[t : t + 3],
    "selected": lambda x, t: x.graph.add(cmd.index_select(0), [x, np.array([[t], [0]])]),
}


def gradient(part, count, batch, dtype="float32"):
    g = nnc.Graph()
    x = g.input("x", (count, batch, 4), dtype)
    terms = [total(g.add(cmd.tanh(), [part(x, t)])) for t in range(count)]
    g.output("dx", g.backward(g.add(cmd.ewsum(), terms), [x])[0])
    return g


@pytest.mark.parametrize("batch", [3, "batch"])
@pytest.mark.parametrize("part", PARTS)
def test_the_traffic_grows_with_the_number_of_parts(part, batch):
    def moved_bytes(count):
        schedule = gradient(PARTS[part], count, batch).compile().schedule_for({"batch": 3})
        return sum(task.call.moved_bytes for task in schedule.tasks)

    assert moved_bytes(160) < 5 * moved_bytes(40)


@pytest.mark.parametrize("part", PARTS)
def test_the_values_add_up_also_after_saving(part, target, tmp_path):
    gradient(PARTS[part], 7, "batch").save(tmp_path / "g.yaml")
    uses = {"overlapping": [1, 2, 3, 3, 3, 3, 3], "selected": [8, 1, 1, 1, 1, 1, 1]}.get(part, [1])
    x = noise(7, 3, 4)
    found = results(target.compile(nnc.load(tmp_path / "g.yaml")), x=x)["dx"]
    np.testing.assert_allclose(found, np.reshape(uses, (-1, 1, 1)) / np.cosh(x) ** 2, 1e-5, 1e-6)


def test_equal_views_keep_gradients_of_their_own_when_asked_for():
    g = nnc.Graph()
    x = g.input("x", (4,))
    unused, first, second = x[1:], x[1:], x[1:]
    loss = g.add(cmd.add(alpha=2, beta=3), [first, second])
    for wrt, expected in [
        ([x], [[0, 5, 5, 5]]),
        ([unused, first, second], [[0] * 3, [2] * 3, [3] * 3]),
    ]:
        found = g.compile(outputs=g.backward(loss, wrt)).run({"x": noise(4)})
        assert [read(value).tolist() for value in found.values()] == expected

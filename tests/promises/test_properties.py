"""Seeded properties that join views, overlap, compiling and files."""

import random

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.core.test_views import numbered, random_factors, random_index
from tests.formats.describe import describe

LETTERS = "ay01eE.-+_:, #&*!|>%@`'\"[]{}~?=\\\n\t\x85\xa0\u2028é😀"


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views_under_any_names_are_saved_and_computed_as_numpy_does(seed, tmp_path):
    rng, graph, expected = random.Random(seed), nnc.Graph(), {}
    source = numbered(4, 6, 2, 3)
    graph.input("input", source.shape, "int32")
    for _ in range(25):
        symbol, array = graph["input"], source
        for _ in range(3):
            index = random_index(rng, array.shape)
            axes = rng.sample(range(array[index].ndim), array[index].ndim)
            symbol, array = symbol[index].permute(axes), array[index].transpose(axes)
            if array.size and len(shape := random_factors(rng, array.size)) <= 4:
                symbol, array = symbol.reshape(shape), array.reshape(shape)
            if rng.random() < 0.3:
                symbol, array = graph.add(cmd.add(), [symbol, symbol]), np.asarray(2 * array)
        name = "".join(rng.choices(LETTERS, k=rng.randint(1, 4)))
        if name not in graph:
            graph.output(name, symbol)
            expected[name] = array
    graph.save(tmp_path / "g.yaml")
    loaded = nnc.load(tmp_path / "g.yaml")
    assert describe(loaded) == describe(graph)
    found = loaded.compile().run({"input": source})
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_any_views_of_one_buffer_are_read_before_they_are_written():
    rng, checked = random.Random(0), 0
    while checked < 200:
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 3))]
        buffer = nnc.tensor(numbered(256))
        a, b, y = (
            buffer.view(shape, rng.randint(120, 130), [rng.randint(-9, 9) for _ in shape])
            for _ in range(3)
        )
        a = y if rng.random() < 0.2 else a
        places = y.numpy().copy()
        if len(np.unique(places)) < places.size:
            with pytest.raises(nnc.OperandError):
                nnc.cmd_exec(cmd.mul(), [a, b], [y])
            continue
        expected = numbered(256)
        expected[places] = a.numpy() * b.numpy()
        nnc.cmd_exec(cmd.mul(), [a, b], [y])
        assert buffer.tolist() == expected.tolist()
        checked += 1

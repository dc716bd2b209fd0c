"""Recipes that reshape by derived sizes, whose text has changed since the first release.

With a release's package, `python recipes.py FOLDER NAME...` stores a checkpoint and a log for each.
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import nnc
from nnc import cmd


def twice_strided(g, x):
    w = g.parameter("filter", nnc.initialize("filter", (1, 1, 3), "normal"))
    for _ in range(2):
        x = g.add(cmd.convolution(stride=2, padding=1), [x, w])
    return x


DERIVATIONS = {
    "quotient": twice_strided,
    "slice": lambda g, x: x[:, :, :6][:, :, :4][:, :, ::2][:, :, ::2],
    # The length is now plain 2.
    "number": lambda g, x: g.add(cmd.pad([[0, 0], [0, 0], [1, 1]]), [x])[:, :, :2],
}


def coarse(g, x):
    return g.add(cmd.upsample(scale=3), [g.add(cmd.max_pool(3, stride=3), [x])])


# Since version 2, these have come to have other values at the lengths that their graphs refuse.
FITTED = {
    "added": lambda g, x: g.add(cmd.add(), [x, coarse(g, x)]),
    "joined": lambda g, x: g.add(cmd.concat(axis=1), [coarse(g, x), x])[:, :1],
}


def recipe(name, activation=cmd.tanh):
    g = nnc.Graph()
    x = g.input("x", ("batch", 1, "length"))
    scale = g.parameter("scale", nnc.initialize("scale", (1,), 0.5))
    h = (DERIVATIONS | FITTED)[name](g, g.add(activation(), [g.add(cmd.mul(), [x, scale])]))
    y = g.output("y", g.add(cmd.reduce_mean(axis=1), [h.reshape(h.shape[0], h.shape[2])]))
    loss = g.add(cmd.mse(), [y, g.input("target", ("batch", 1))])
    samples = np.sin(np.arange(8 * 9, dtype=np.float32)).reshape(8, 1, 9)
    data = {"x": samples, "target": samples[:, :, 0]}
    return nnc.Recipe(g, loss, cmd.adam(rate=0.1), data, epochs=3, batch_size=4)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            nnc.train(dataclasses.replace(recipe(name), epochs=1), folder)
            shutil.copy(
                f"{folder}/checkpoint.safetensors", Path(sys.argv[1], f"{name}.safetensors")
            )
            nnc.train(recipe(name), folder)
            shutil.copy(f"{folder}/log.csv", Path(sys.argv[1], f"{name}.csv"))

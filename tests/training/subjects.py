"""Small models and data sources. As a script, this trains from each source on all ranks."""

import sys
import threading
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import nnc
from nnc import cmd, nn

X = np.random.default_rng(0).standard_normal((21, 4))
Y = X[:, :3].argmax(1)


class Loader:
    """Shuffles with one generator for all epochs and reuses its buffer, as real loaders may."""

    def __init__(self, fails_at=None):
        self.random, self.left, self.threads = np.random.default_rng(5), fails_at, set()

    def __iter__(self):
        buffer = np.empty((7, 4), np.float32)
        for rows in self.random.permutation(21).reshape(3, 7):
            self.threads.add(threading.current_thread())
            if self.left is not None and (left := self.left - 1) < 0:
                raise OSError("the disk is gone")
            self.left, buffer[...] = self.left and left, X[rows]
            yield buffer, Y[rows]


def by_epoch(epoch):
    for row in np.random.default_rng(epoch).permutation(21):
        yield {"x": X[row], "y": Y[row], "path": "not an input"}


SOURCES = {
    "arrays": lambda: (X, Y),
    "samples": lambda: list(zip(X.tolist(), Y.tolist(), strict=True)),
    "batches": lambda: [{"x": X[i : i + 7], "y": Y[i : i + 7]} for i in (0, 7, 14)],
    "loader": Loader,
    "function": lambda: by_epoch,
}


def values(holder):
    return {name: np.array(x.numpy()) for name, x in holder.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in values(expected).items():
        assert_array_equal(found[name].numpy(), value, name)


def batches(count, width=4):
    rng = np.random.default_rng(0)
    for size in rng.integers(3, 7, count):
        yield {"x": rng.standard_normal((size, width), np.float32), "y": rng.integers(0, 3, size)}


def layers(library, dropout=0.0):
    n = library.nn
    return n.Sequential(
        *(n.Linear(4, 8, bias=False), n.BatchNorm1d(8), n.Tanh(), n.Dropout(dropout)),
        *(n.Linear(8, 8), n.Tanh(), n.Linear(8, 3)),
    )


def classifier(net, width=4):
    g = nnc.Graph()
    logits = g.output("logits", net(g.input("x", ("batch", width))))
    g.output("loss", cmd.softmax_crossentropy()(logits, g.input("y", ("batch",), "int64")))
    return g


def seeded(make):
    nnc.seed(1)
    return make()


def train_from_sources(folder, data_parallel):
    for name, source in SOURCES.items():
        net = seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
        options = {"validation": source(), "batch_size": 4, "accumulate": 2, "epochs": 3}
        options["metrics"] = {"top": lambda outputs, inputs: outputs["logits"].max(1)}
        recipe = nnc.Recipe(classifier(net), "loss", cmd.adam(rate=0.05), source(), **options)
        stop = {"on_step": lambda step, loss: step == 4}
        nnc.train(recipe, Path(folder, name), data_parallel=data_parallel, quiet=True, **stop)


if __name__ == "__main__":
    train_from_sources(sys.argv[1], data_parallel=True)

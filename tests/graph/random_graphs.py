"""Seeded graphs."""

import contextlib
from typing import NamedTuple

import numpy as np

import nnc
from nnc import cmd
from nnc.commands.elementwise import Elementwise
from nnc.testing.arrays import noise
from tests.samples import SAMPLES

ELEMENTWISE = [
    case.command
    for record in SAMPLES.values()
    for case in record.small[:3]
    if isinstance(case.command, Elementwise)
]


class Sample(NamedTuple):
    graph: nnc.Graph
    feed: dict[str, np.ndarray]


def random_graph(seed, length=14):
    """Products, norms, views, chains, repeats and fan-out, in float64 and without kinks.

    Its outputs are "loss" and a few intermediates. Half of the seeds name the input's sizes.
    """
    return _Grower(seed).grown(length)


def random_elementwise_graph(seed, dtype, length=30):
    """Any element-wise commands, in both directions, on broadcast and rearranged inputs."""
    rng, graph, feed = np.random.default_rng(seed), nnc.Graph(), {}

    def pick(choices):
        return choices[rng.integers(len(choices))]

    rows, columns = pick([(3, 5), (70, 18), (40, 66), (2, 1100)])
    for shape in [(rows, columns)] * 3 + [(columns, rows), (columns,), (rows, 1), ()]:
        feed[f"x{len(feed)}"] = np.asarray(noise(rng, shape, dtype)).astype(nnc.DType(dtype).numpy)
    pool = [graph.input(name, array.shape, dtype) for name, array in feed.items()]
    pool[3] = pool[3].permute(1, 0)
    sources = len(pool)
    while len(pool) < sources + length:
        command = pick(ELEMENTWISE)
        inputs = [pick(pool[-3:] if rng.random() < 0.6 else pool) for _ in command.reads]
        if command.reads[-1].variadic:
            inputs += [pick(pool) for _ in range(rng.integers(4))]
        with contextlib.suppress(nnc.Error):  # of dtypes or shapes that the command refuses
            pool.append(y := graph.add(command, inputs))
            if rng.random() < 0.3:
                out = [{"like": x} if x.dtype.is_float else None for x in inputs]
                made = graph.add(command.backward, [pick([y, pool[0]]), *inputs, y], out)
                pool += filter(None, made if isinstance(made, tuple) else [made])
            if rng.random() < 0.2:
                pool.append(graph.add(command, inputs))
    read = {symbol for node in graph.nodes for symbol in node.inputs}
    for symbol in pool[sources:]:
        if symbol not in read or rng.random() < 0.1:
            # Through a view, a result lies in the arena, where it can replace an input.
            whole = symbol[None] if rng.random() < 0.5 else symbol
            graph.output(f"y{len(graph.outputs)}", whole)
    return Sample(graph, feed)


class _Grower:
    def __init__(self, seed):
        self.rng, self.graph = np.random.default_rng(seed), nnc.Graph()
        x = self.rng.standard_normal((2, 3, 4, 5))
        shape = ("n", 3, "h", 5) if seed % 2 else x.shape
        self.feed, self.sizes = {"x": x}, {"n": 2, "h": 4}
        self.pool = [self.graph.input("x", shape, "float64")]

    def grown(self, length):
        moves = [
            *(self.convolve, self.multiply, self.normalise, self.activate, self.activate),
            *(self.combine, self.combine, self.combine, self.reduce),
            *(self.slice, self.permute, self.reshape, self.window),
            *(self.chain, self.repeat, self.join),
        ]
        while len(self.pool) <= length:
            recent = self.pool[-3:] if self.rng.random() < 0.8 else self.pool
            if made := self.pick(moves)(self.pick(recent)):
                self.pool.append(made)
        read = {symbol for node in self.graph.nodes for symbol in node.inputs}
        loss = self.graph.constant("zero", 0 * np.ones(()))
        for end in (symbol for symbol in self.pool if symbol not in read):
            loss = self.add(cmd.add(), loss, self.total(end))
        self.graph.output("loss", loss)
        for index in range(2):
            self.graph.output(f"probe{index}", self.pick(self.pool))
        return Sample(self.graph, self.feed)

    def total(self, x):
        """Weighted unevenly, or gradients that reach the wrong elements would go unnoticed."""
        weights = self.graph.constant(f"c{len(self.graph.symbols)}", self.noise(self.shape(x)))
        return self.add(cmd.reduce_sum(keepdims=False), self.add(cmd.mul(), x, weights))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def noise(self, shape):
        return 0.5 * self.rng.standard_normal(shape)

    def shape(self, x):
        return tuple(nnc.core.dims.evaluate(size, self.sizes) for size in x.shape)

    def add(self, command, *inputs):
        return self.graph.add(command, inputs)

    def parameter(self, *shape):
        """Now and then one that is in use already."""
        fitting = [name for name, w in self.graph.parameters.items() if w.shape == shape]
        if fitting and self.rng.random() < 0.3:
            return self.graph[self.pick(fitting)]
        return self.graph.parameter(f"w{len(self.graph.parameters)}", self.noise(shape))

    def convolve(self, x):
        if x.ndim not in (3, 4):
            return None
        w = self.parameter(3, self.shape(x)[1], *[3] * (x.ndim - 2))
        return self.add(cmd.convolution(padding=1), x, w, self.pick([None, self.parameter(3)]))

    def multiply(self, x):
        depth = x.ndim and self.shape(x)[-1]
        return depth and self.add(cmd.gemm(), x, self.parameter(depth, 5), self.parameter(5))

    def normalise(self, x):
        if x.ndim < 2:
            return None
        channels, name = self.shape(x)[1], len(self.graph.symbols)
        mean = self.graph.constant(f"mean{name}", self.noise(channels))
        var = self.graph.constant(f"var{name}", self.rng.uniform(0.5, 2, channels))
        training = np.prod(self.shape(x)) > 8 * channels and self.rng.random() < 0.4
        affine = self.parameter(channels), self.parameter(channels)
        return self.add(cmd.batch_norm(training, epsilon=0.1), x, *affine, mean, var)

    def activate(self, x):
        return self.add(self.pick([cmd.tanh(), cmd.softmax() if x.ndim else cmd.tanh()]), x)

    def combine(self, x):
        shape = self.shape(x)
        others = [other for other in self.pool if self.shape(other) == shape]
        others.append(self.parameter(*[self.pick([1, size]) for size in shape[1:]]))
        command = self.pick([cmd.add(), cmd.add(), cmd.add(0.5, 1), cmd.mul()])
        return self.add(command, *[x, self.pick(others)][:: self.pick([1, -1])])

    def chain(self, x):
        smooth = [cmd.sigmoid(), cmd.swish(), cmd.gelu(), cmd.sin(), cmd.erf(), cmd.softplus()]
        y = x
        for _ in range(self.rng.integers(2, 5)):
            y = self.add(self.pick([*smooth, cmd.neg(), cmd.atan()]), y)
            if self.rng.random() < 0.4:
                y = self.add(self.pick([cmd.sub(), cmd.mul(), cmd.ewsum()]), y, x)
        return y

    def repeat(self, x):
        """The node that made `x`, once more, and something that tells the two apart."""
        for operation, inputs, outputs in self.graph.nodes:
            if x in outputs:
                return self.add(cmd.add(0.5, 0.25), x, self.graph.add(operation, inputs))
        return None

    def join(self, x):
        fits = x.ndim and np.prod(self.shape(x)) < 200 and isinstance(x.shape[-1], int)
        return fits and self.add(cmd.concat(-1), x, self.add(cmd.cos(), x))

    def reduce(self, x):
        return x.ndim > 2 and self.add(cmd.reduce_mean(self.pick(range(x.ndim)), False), x)

    def slice(self, x):
        parts = [slice(None), slice(None), slice(None, None, -1), slice(-2, None), slice(1, None)]
        parts += [slice(None, None, 2), slice(3, None, -2), slice(-1, 0, -1), -1, 0]
        key = [self.pick(parts) if size > 1 else slice(None) for size in self.shape(x)]
        return x[(*key, None) if x.ndim < 3 else tuple(key)]

    def permute(self, x):
        return x.permute([int(axis) - x.ndim for axis in self.rng.permutation(x.ndim)])

    def reshape(self, x):
        return x.ndim and x.reshape(self.pick([(x.shape[0], -1), (-1, x.shape[-1]), x.shape[::-1]]))

    def window(self, x):
        shape, strides = self.rng.integers(2, 4, 3), self.rng.integers(-2, 5, 3)
        spans = (shape - 1) * strides
        room = np.prod(self.shape(x)) - np.abs(spans).sum()
        return room > 0 and x.view(shape, self.rng.integers(room) - spans[spans < 0].sum(), strides)

import numpy as np

import nnc
from nnc import cmd
from tests.targets import read


def noise(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def results(plan, **feed):
    return {name: read(tensor) for name, tensor in plan.run(feed).items()}


def copies(tensors):
    return {name: read(tensor).copy() for name, tensor in tensors.items()}


def same(first, second):
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name]) for name in first
    )


def assert_same_bits(found, expected):
    """But for those of a NaN."""
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        actual = found[name]
        assert actual.dtype == wanted.dtype, name
        if wanted.dtype.name == "bfloat16":  # which NumPy does not know for a float
            actual, wanted = actual.astype("float32"), wanted.astype("float32")
        np.testing.assert_array_equal(actual, wanted, name, strict=True)
        if wanted.dtype.kind == "f":
            zeros = wanted == 0
            assert np.array_equal(np.signbit(actual[zeros]), np.signbit(wanted[zeros])), name


def total(x):
    return x.graph.add(cmd.reduce_sum(keepdims=False), [x])


def operations(plan):
    """A backward has a prime, and the links of a chain are joined by plus signs."""

    def spelled(operation):
        if operation.name == "fused_elementwise":
            return "+".join(spelled(member.command) for member in operation.members)
        return operation.name + "'" * getattr(operation, "is_backward", False)

    return [spelled(node.operation) for node in plan.nodes]


def normalised(x, name, channels, **options):
    """A batch norm whose four parameters are `name`.weight, .bias, .mean and .var."""
    graph = x.graph
    values = {"weight": 1 + noise(channels) / 4, "bias": noise(channels, seed=1)}
    values |= {"mean": noise(channels, seed=2), "var": 1 + noise(channels, seed=3) ** 2}
    parameters = [graph.parameter(f"{name}.{key}", value) for key, value in values.items()]
    return graph.add(cmd.batch_norm(**options), [x, *parameters])


def classifier(dropout=0):
    """Takes "x" and "labels", and returns "logits" and "loss"."""
    graph = nnc.Graph()
    x, labels = graph.input("x", ("batch", 2, 6, 6)), graph.input("labels", ("batch",), "int64")
    h = graph.add(cmd.convolution(), [x, graph.parameter("conv.weight", noise(4, 2, 3, 3) / 4)])
    h = graph.add(cmd.relu(), [normalised(h, "bn", 4)]).reshape("batch", 64)
    if dropout:
        h = graph.add(cmd.dropout(dropout), [h])
    fc = graph.parameter("fc.weight", noise(3, 64) / 8), graph.parameter("fc.bias", noise(3))
    logits = graph.output("logits", graph.add(cmd.gemm(transpose_b=True), [h, *fc]))
    graph.output("loss", graph.add(cmd.softmax_crossentropy(), [logits, labels]))
    return graph


def batch(seed=0, size=8):
    labels = np.random.default_rng(seed).integers(0, 3, size)
    return {"x": noise(size, 2, 6, 6, seed=seed), "labels": labels}

"""Every command gives the same values as the node of a graph."""

import pytest

import nnc
from tests.commands.placement import STYLES, GuardedTensor
from tests.commands.trial import WRITERS, edge_trials, generator, small_trials
from tests.targets import read


def check_as_node(trial, target, fed, optimize=True):
    """The inputs at the positions in `fed` are the graph's inputs, and the others parameters."""
    graph, rng, feeds, operands = nnc.Graph(), generator(trial.title), {}, []
    for position, array in enumerate(trial.inputs):
        name = f"in{position}"
        if array is None:
            operands.append(None)
        elif position in fed:
            operands.append(graph.input(name, array.shape, array.dtype))
            feeds[name] = GuardedTensor(array, target, STYLES[rng.integers(len(STYLES))], rng)
        else:
            operands.append(graph.parameter(name, array))
    out = [
        spec and {"name": f"out{position}", "shape": spec.shape, "dtype": spec.dtype}
        for position, spec in enumerate(trial.outputs)
    ]
    with trial.noting_failures(f"as a node with inputs {list(feeds)}"):
        graph.add(trial.command, operands, out)
        names = [entry["name"] for entry in out if entry]
        plan = target.compile(graph, outputs=names, optimize=optimize)
        results = plan.run({name: feed.tensor for name, feed in feeds.items()})
        trial.check([entry and read(results[entry["name"]]) for entry in out])
        for feed in feeds.values():
            feed.assert_untouched()


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.parametrize("operation", WRITERS)
def test_node(operation, target):
    for index, trial in enumerate(small_trials(operation)):
        positions = range(len(trial.inputs))
        check_as_node(trial, target, fed=positions, optimize=index % 2 == 0)
        check_as_node(trial, target, fed=[positions[:1], positions[1:], ()][index % 3])


WEIGHTED = ["batch_norm", "convolution", "convolution_transpose", "gemm"]


@pytest.mark.native
@pytest.mark.parametrize("operation", WEIGHTED)
def test_packed_weights_at_tile_edges(operation, target):
    for trial in edge_trials(operation):
        check_as_node(trial, target, fed=[0])


@pytest.mark.one_isa
@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("operation", WEIGHTED)
def test_packed_weights_of_other_dtypes(operation, dtype, target):
    for trial in small_trials(operation, dtype):
        check_as_node(trial, target, fed=[0])

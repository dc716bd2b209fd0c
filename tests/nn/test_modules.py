"""The structure of modules, and their checkpoints."""

import copy

import numpy as np
import pytest

import nnc
from nnc import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.parts = nn.ModuleDict({"norm": nn.BatchNorm1d(3)})
        self.scale = nn.Parameter([1.0], requires_grad=False)
        self.register_buffer("scratch", [1, 2], persistent=False)


def values(net):
    return {name: p.tolist() for name, p in net.state_dict().items()}


def test_names_of_tied_frozen_and_unsaved_tensors():
    net, norm = copy.deepcopy(Tied()), ["parts.norm.weight", "parts.norm.bias"]
    statistics = ["parts.norm.running_mean", "parts.norm.running_var"]
    assert net.head.weight is net.embed.weight
    assert [name for name, _ in net.named_parameters()] == [
        "scale",
        "embed.weight",
        "head.bias",
        *norm,
    ]
    assert [name for name, _ in net.named_buffers()] == ["scratch", *statistics]
    assert list(net.state_dict()) == [
        "scale",
        "embed.weight",
        "head.weight",
        "head.bias",
        *norm,
        *statistics,
    ]
    assert [p.trainable for p in net.parameters()] == [False, True, True, True, True]
    assert [module.training for module in net.eval().modules()] == [False] * 5


def test_a_tied_weight_loads_under_either_name():
    net, source = Tied(), values(Tied())
    net.load_state_dict({name: value for name, value in source.items() if name != "embed.weight"})
    assert values(net) == source


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head.bias": None}, "'head.bias' is missing"),
        (
            {"head.bias": None, "head.bais": [0] * 5},
            "'head.bais' is unknown; did you mean 'head.bias'",
        ),
        (
            {"parts.norm.running_var": [1, 2]},
            r"'parts.norm.running_var': its value must have shape \[3\]",
        ),
        ({"parts.norm.running_var": np.ones(3, int)}, "must be float32, found int64"),
        ({"head.weight": np.zeros((5, 3))}, "'head.weight': it is tied to 'embed.weight'"),
        ({"scale": "one"}, "'scale'"),
    ],
)
def test_a_refused_checkpoint_changes_nothing(changes, message):
    net, state = Tied(), {**Tied().state_dict(), **changes}
    before = values(net)
    with pytest.raises(nnc.Error, match=message):
        net.load_state_dict({name: value for name, value in state.items() if value is not None})
    assert values(net) == before


def test_loading_loosely_swaps_and_converts():
    net = nn.ParameterList([[1.0], [2.0], [3.0], [4.0]])
    state = {"0": net[1], "1": net[0], "2": np.array([5], np.float16), "other": 0}
    assert net.load_state_dict(state, strict=False) == (["3"], ["other"])
    assert [p.item() for p in net] == [2, 1, 5, 4]


def test_containers():
    a, b, c = nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    layers = nn.ModuleList([a, c]).insert(1, b)
    assert list(layers.state_dict()) == ["1.weight", "1.bias", "2.weight"]
    del layers[0]
    layers[-2] = a
    assert (list(layers), list(layers.state_dict())) == ([a, c], ["1.weight"])
    chain = nn.Sequential({"act": a, "fc": b}).append(c)
    assert list(chain[1:].state_dict()) == ["fc.weight", "fc.bias", "2.weight"]
    x = nnc.full(2, 1)
    assert chain(x).tolist() == c(b(x)).tolist()
    with pytest.raises(nnc.BoundsError, match="none of the 3"):
        chain[3]
    with pytest.raises(nnc.ParameterError, match="expected a module"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(nnc.ParameterError, match="ModuleList has no forward"):
        layers(x)


def test_a_plain_tensor_does_not_replace_a_parameter():
    with pytest.raises(nnc.ParameterError, match=r"write weight\[...\] = value"):
        nn.Linear(2, 2).weight = nnc.zeros((2, 2))


def test_conversion_leaves_integers():
    net = Tied().to(dtype="float16")
    assert {str(p.dtype) for p in net.state_dict().values()} == {"float16"}
    assert net.scratch.dtype == "int64"
    with pytest.raises(nnc.DeviceError):
        net.to("tpu")


def test_an_error_names_its_layer():
    with pytest.raises(nnc.ShapeError) as caught:
        nn.Sequential(nn.Linear(4, 2), nn.Linear(3, 2))(nnc.zeros(4))
    assert caught.value.__notes__ == [
        "in the layer Linear(in_features=3, out_features=2, bias=True)"
    ]

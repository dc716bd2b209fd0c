"""Each layer against PyTorch's of the same name, arguments and state."""

import copy
import re

import numpy as np
import pytest

import nnc
from nnc import cmd, nn

torch = pytest.importorskip("torch")
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def fractions(*shape):
    return RANDOM.uniform(0.05, 0.95, shape).astype(np.float32)


CLASSES = np.array([[0, 3, -100], [2, 2, 1]])
SEQUENCES, LINE, IMAGE, VOLUME = (2, 5, 4), (2, 4, 9), (2, 4, 7, 6), (2, 4, 4, 5, 4)
PADDING = np.array([[False] * 5, [False, False, False, True, True]])
# An expression that makes the layer in both libraries, and its inputs or their shapes.
CASES = [
    ("Linear(4, 3)", SEQUENCES),
    ("Linear(4, 3, bias=False)", (4,)),
    ("Embedding(7, 3, padding_idx=-5)", np.array([[1, 2, 2], [6, 0, 1]])),
    ("Conv1d(4, 6, 3, stride=2, padding=1, groups=2)", LINE),
    ("Conv1d(4, 2, 4, padding='same', padding_mode='circular')", LINE),
    ("Conv2d(4, 3, (3, 2), padding='same', dilation=(2, 1), bias=False)", IMAGE),
    ("Conv2d(4, 3, 3, (1, 2), (1, 2), padding_mode='reflect')", IMAGE[1:]),
    ("Conv3d(4, 2, 2, padding='valid')", VOLUME),
    ("ConvTranspose1d(4, 6, 3, 2, 1, 1, 2)", LINE),
    ("ConvTranspose2d(4, 3, (2, 3), stride=(2, 1), dilation=2)", IMAGE),
    ("ConvTranspose3d(4, 2, 2, stride=2, bias=False)", VOLUME),
    ("BatchNorm1d(4, momentum=0.3)", (6, 4)),
    ("BatchNorm1d(4, affine=False)", LINE),
    ("BatchNorm2d(4, eps=0.1)", IMAGE),
    ("BatchNorm3d(4, track_running_stats=False)", VOLUME),
    ("InstanceNorm1d(4)", LINE[1:]),
    ("InstanceNorm2d(4, affine=True)", IMAGE),
    ("InstanceNorm3d(4)", VOLUME),
    ("GroupNorm(2, 4)", IMAGE),
    ("LayerNorm(4, bias=False)", SEQUENCES),
    ("LayerNorm([5, 4])", SEQUENCES),
    ("RMSNorm(4)", floats(*SEQUENCES) / 3000),
    ("MaxPool1d(3, 2, 1, ceil_mode=True)", LINE),
    ("MaxPool2d((3, 2), dilation=2, return_indices=True)", IMAGE),
    ("MaxPool3d(2)", VOLUME[1:]),
    ("AvgPool1d(2)", LINE),
    ("AvgPool2d(3, 2, 1, True, False)", IMAGE),
    ("AvgPool3d((2, 3, 2), 1, 1)", VOLUME),
    ("AdaptiveAvgPool1d(3)", LINE),
    ("AdaptiveAvgPool2d(1)", IMAGE),
    ("AdaptiveAvgPool2d((3, 8))", IMAGE),
    ("AdaptiveAvgPool3d((None, 2, 1))", VOLUME),
    ("AdaptiveMaxPool1d(1)", np.round(floats(*LINE))),
    ("AdaptiveMaxPool2d((3, 4))", np.round(floats(*IMAGE))),
    ("AdaptiveMaxPool3d(2)", VOLUME),
    ("Flatten()", IMAGE),
    ("Flatten(0, 1)", IMAGE),
    ("Unflatten(1, (2, -1))", IMAGE),
    ("Upsample(scale_factor=2)", IMAGE),
    ("Upsample(size=(9, 4), mode='bilinear', align_corners=True)", IMAGE),
    ("Upsample(scale_factor=1.5, mode='bicubic')", IMAGE),
    ("Upsample(size=4, mode='nearest-exact')", LINE),
    *(
        (text, floats(2, 4, 3) * 4)
        for text in """
            ReLU() ReLU6() Sigmoid() Tanh() SiLU() Mish() Hardswish() Hardsigmoid() GELU()
            GELU('tanh') LeakyReLU(0.2) LeakyReLU(-0.2) ELU(0.5) Hardtanh(-2,1) Softplus()
            Softplus(2,3) PReLU() PReLU(4) Softmax(1) LogSoftmax(-1) Identity(3) Dropout(0)
            SELU() LogSigmoid() Softsign() GLU(1)
        """.split()  # noqa: SIM905
    ),
    ("MultiheadAttention(4, 2, batch_first=True)", SEQUENCES, SEQUENCES, SEQUENCES, PADDING),
    ("MultiheadAttention(4, 2, bias=False, kdim=3, vdim=6)", SEQUENCES, (7, 5, 3), (7, 5, 6)),
    ("MultiheadAttention(4, 1)", (3, 4), (5, 4), (5, 4), PADDING[1]),
    ("LSTM(4, 3)", SEQUENCES),
    ("LSTM(4, 3, 2, batch_first=True, bidirectional=True)", SEQUENCES),
    ("LSTM(4, 3, bias=False, proj_size=2)", (5, 4)),
    ("GRU(4, 3, 2, batch_first=True, bidirectional=True)", SEQUENCES, (4, 2, 3)),
    ("GRU(4, 3, bias=False)", (5, 4), (1, 3)),
    ("RNN(4, 3, 2, 'relu', bidirectional=True)", SEQUENCES),
    ("RNN(4, 3)", (5, 4)),
    ("LSTMCell(4, 3)", (5, 4)),
    ("GRUCell(4, 3)", (5, 4), (5, 3)),
    ("RNNCell(4, 3, False, 'relu')", (4,), (3,)),
    ("MSELoss()", LINE, LINE),
    ("L1Loss(reduction='sum')", LINE, LINE),
    ("SmoothL1Loss(beta=0.5, reduction='none')", LINE, LINE),
    ("HuberLoss(delta=0.7)", LINE, LINE),
    ("BCELoss(WEIGHT)", fractions(3, 4), fractions(3, 4)),
    ("BCEWithLogitsLoss()", (3, 4), fractions(3, 4)),
    ("BCEWithLogitsLoss(WEIGHT, pos_weight=WEIGHT)", (3, 4), fractions(3, 4)),
    ("NLLLoss()", (2, 4, 3), CLASSES),
    ("NLLLoss(WEIGHT, reduction='sum')", (3, 4), CLASSES[0]),
    ("CrossEntropyLoss(label_smoothing=0.1)", (3, 4), CLASSES[0]),
    ("CrossEntropyLoss()", (3, 4), fractions(3, 4)),
    ("CrossEntropyLoss(reduction='none')", (2, 4, 3), CLASSES),
    ("CrossEntropyLoss()", (4,), np.array(2)),
    ("CrossEntropyLoss(WEIGHT, label_smoothing=0.2)", (2, 4, 3), CLASSES),
    ("CrossEntropyLoss(WEIGHT, label_smoothing=0.2)", (2, 4, 3), fractions(2, 4, 3)),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def pair(text):
    """The layer in nnc and in PyTorch, with the same random state."""
    weight = np.array([1, 0.5, 2, 3], np.float32)
    peer = eval(text, {**vars(torch.nn), "WEIGHT": torch.tensor(weight)})
    for value in peer.state_dict().values():
        if value.is_floating_point() and "Loss" not in text:
            value.copy_(torch.tensor(fractions(*value.shape) - 0.5 * (value.ndim > 1)))
    layer = eval(text, {**vars(nn), "WEIGHT": weight})
    layer.load_state_dict(peer.state_dict())
    return layer, peer


def flat(outputs):
    if isinstance(outputs, tuple):
        return [y for each in outputs for y in flat(each)]
    return [] if outputs is None else [outputs]


def assert_close(found, expected):
    found, expected = list(found), [each.detach().numpy() for each in expected]
    assert [each.shape for each in found] == [each.shape for each in expected]
    for mine, theirs in zip(found, expected, strict=True):
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(np.asarray(mine), theirs, rtol=1e-5, atol=1e-5 * scale)


def graph_of(layer, arrays, is_batched):
    g = nnc.Graph()
    symbols = [
        g.input(f"x{i}", ("batch", *x.shape[1:]) if is_batched else x.shape, x.dtype)
        for i, x in enumerate(arrays)
    ]
    for i, y in enumerate(flat(layer(*symbols))):
        g.output(f"y{i}", y)
    return g


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_layer_agrees_with_pytorch(case, tmp_path):
    text, *given = case
    arrays = [floats(*each) if isinstance(each, tuple) else each for each in given]
    layer, peer = pair(text)
    names = [name for name in peer.state_dict() if name != "num_batches_tracked"]
    assert list(layer.state_dict()) == names
    assert list(dict(layer.named_parameters())) == list(dict(peer.named_parameters()))

    inputs = [torch.tensor(x) for x in arrays]
    assert_close(flat(layer.eval()(*arrays)), expected := flat(peer.eval()(*inputs)))
    is_batched = len({x.shape[:1] for x in arrays}) == 1 and arrays[0].shape[:1] in ((2,), (6,))
    g = graph_of(layer, arrays, is_batched)
    assert list(g.parameters) == names
    g.save(tmp_path / "g.yaml")
    assert_close(flat(nnc.load(tmp_path / "g.yaml")(*arrays)), expected)

    first = inputs[0].requires_grad_(inputs[0].is_floating_point())
    y = flat(peer.train()(*inputs))[0]
    (y * torch.tensor(weights := floats(*y.shape))).sum().backward()
    parameters, twin = dict(peer.named_parameters()), copy.deepcopy(layer).train()
    by_name, *by_input = nnc.grad(
        lambda net, x: flat(net(x, *arrays[1:]))[0] * weights, (0, 1)[: 1 + first.requires_grad]
    )(twin, arrays[0])
    assert_close(
        [*by_name.values(), *by_input],
        [x.grad for x in (*parameters.values(), first) if x.requires_grad],
    )
    assert_close(twin.buffers(), [peer.get_buffer(name) for name, _ in twin.named_buffers()])

    loss = cmd.reduce_sum(keepdims=False)(g["y0"] * weights)
    if first.requires_grad and "BatchNorm" not in text:
        plan = g.compile(outputs=g.backward(loss, "x0"))
        assert_close(plan.run(dict(zip(g.inputs, arrays, strict=True))).values(), [first.grad])
    if parameters:  # plain descent at a rate of 1 reveals the gradients
        g.minimize(loss, cmd.sgd(1)).compile().run(dict(zip(g.inputs, arrays, strict=True)))
        state = peer.state_dict() | {name: p - p.grad for name, p in parameters.items()}
        assert_close(layer.state_dict().values(), [state[name] for name in names])


def test_batch_norm_moves_its_statistics_only_in_training():
    layer, peer = pair("BatchNorm2d(4, momentum=0.3)")
    plan = graph_of(layer, [x := floats(*IMAGE)], is_batched=True).compile()
    for mode in (True, True, False):
        assert_close([layer.train(mode)(x)], [peer.train(mode)(torch.tensor(x))])
        assert_close(layer.buffers(), [peer.running_mean, peer.running_var])
        assert_close(plan.run({"x0": x}).values(), [peer.eval()(torch.tensor(x))])


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("mask", ["causal", "bool", "float"])
def test_masks_of_self_attention(mask, need_weights):
    layer, peer = pair("MultiheadAttention(4, 2, batch_first=True)")
    x, hidden = floats(*SEQUENCES), np.triu(np.ones((5, 5), bool), 1)
    given = {"bool": hidden, "float": floats(4, 5, 5)}.get(mask)
    options = {"need_weights": need_weights, "average_attn_weights": False}
    same, theirs = torch.tensor(x), torch.tensor(hidden if given is None else given)
    expected = flat(peer(same, same, same, torch.tensor(PADDING), attn_mask=theirs, **options))

    def attend(x, padding):
        return layer(x, x, x, padding, attn_mask=given, is_causal=given is None, **options)

    assert_close(flat(attend(x, PADDING)), expected)
    assert_close(flat(graph_of(attend, [x, PADDING], is_batched=True)(x, PADDING)), expected)


@pytest.mark.parametrize("shape", [SEQUENCES, (5, 4)])
def test_self_attention_with_time_first(shape):
    layer, peer = pair("MultiheadAttention(4, 2)")
    x = floats(*shape)
    assert_close(layer(x, x, x), peer(*[torch.tensor(x)] * 3))


def test_an_lstm_continues_from_a_state_and_drops_between_layers():
    layer, peer = pair("LSTM(4, 3, 2, dropout=1.0, bidirectional=True)")
    x, h, c = floats(*SEQUENCES), floats(4, 5, 3), floats(4, 5, 3)
    for mode in (True, False):
        expected = peer.train(mode)(torch.tensor(x), (torch.tensor(h), torch.tensor(c)))
        assert_close(flat(layer.train(mode)(x, (h, c))), flat(expected))
    g = graph_of(lambda x, *state: layer(x, state), [x, h, c], is_batched=False)
    assert_close(g(x, h, c), flat(expected))


def test_a_transposed_convolution_takes_an_output_size():
    layer, peer = pair("ConvTranspose2d(4, 2, 3, stride=2)")
    x = floats(*IMAGE)
    assert_close([layer(x, (16, 13))], [peer(torch.tensor(x), (16, 13))])
    with pytest.raises(nnc.ShapeError, match=r"output_size must be \[15, 13\]"):
        layer(x, (17, 13))


@pytest.mark.parametrize(("kind", "shared_axes"), [(nn.Dropout, ()), (nn.Dropout2d, (2, 3))])
def test_dropout_follows_the_mode(kind, shared_axes):
    layer, x = kind(0.75), np.ones((50, 40, 2, 2), np.float32)
    y = layer(x).numpy()
    assert set(np.unique(y)) == {0, 4}
    assert abs(y.mean() - 1) < 0.25
    assert (y == y.max(shared_axes, keepdims=True)).all()
    g = graph_of(layer, [x], is_batched=True)
    assert [node.operation.training for node in g.nodes if node.operation.name == "dropout"] == [
        None
    ]
    assert g(x).tolist() == layer.eval()(x).tolist() == x.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "Linear(90, 900)",
        "Embedding(90, 90, padding_idx=3)",
        "Conv2d(20, 900, 3, groups=2)",
        "ConvTranspose2d(20, 900, 2, groups=2)",
        "MultiheadAttention(64, 2)",
        "MultiheadAttention(64, 2, kdim=200)",
        "LSTM(8, 200)",
        "BatchNorm2d(3)",
        "LayerNorm(3)",
        "PReLU(3)",
    ],
)
def test_initial_distributions(text):
    expected = eval(text, dict(vars(torch.nn))).state_dict()
    for name, value in eval(text, dict(vars(nn))).state_dict().items():
        mine, theirs = (np.quantile(x.numpy(), [0.02, 0.5, 0.98]) for x in (value, expected[name]))
        assert np.abs(mine - theirs).max() <= 0.15 * (theirs[2] - theirs[0]), name


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Embedding(3, 3, max_norm=1.0)", "max_norm"),
        ("Embedding(3, 3, padding_idx=3)", "padding_idx"),
        ("Linear(-1, 3)", "in_features"),
        ("Conv2d(3, 4, 3, groups=2)", "groups"),
        ("Conv2d(3, 4, (3, 3, 3))", "kernel_size"),
        ("Conv2d(3, 4, 3, 2, 'same')", "padding"),
        ("ConvTranspose2d(3, 4, 3, padding_mode='reflect')", "padding_mode"),
        ("BatchNorm2d(3, momentum=None)", "momentum"),
        ("InstanceNorm2d(3, track_running_stats=True)", "track_running_stats"),
        ("AvgPool2d(2, divisor_override=1)", "divisor_override"),
        ("AdaptiveMaxPool2d(2, return_indices=True)", "return_indices"),
        ("MultiheadAttention(4, 2, add_bias_kv=True)", "add_bias_kv"),
        ("MultiheadAttention(4, 3)", "num_heads"),
        ("Upsample(scale_factor=2, mode='area')", "mode"),
        ("Dropout(2)", "p"),
        ("Softmax()", "dim"),
        ("MSELoss(reduction='max')", "reduction"),
    ],
)
def test_an_argument_is_refused_by_name(text, name):
    with pytest.raises(nnc.ParameterError, match=re.match(r"\w+", text)[0] + f".*{name}") as caught:
        eval(text, dict(vars(nn)))
    assert caught.value.parameter == name


def test_a_negative_class_is_refused():
    with pytest.raises(nnc.BoundsError):
        nn.NLLLoss()(floats(2, 4), np.array([0, -1]))


def test_repr_is_that_of_pytorch():
    text = """Sequential(
        Conv2d(3, 4, 3, padding=1, bias=False), MaxPool2d(3, 2), Sequential(ReLU(), Flatten()),
        Linear(3, 4), Embedding(3, 4, 1), LSTM(3, 4, 2, batch_first=True), GELU(),
    )"""
    assert repr(eval(text, dict(vars(nn)))) == repr(eval(text, dict(vars(torch.nn))))

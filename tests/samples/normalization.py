import numpy as np

from nnc import cmd
from tests.samples.record import Case, Operand, around, positive, samples, scaled


def masked(rng, shape, dtype):
    """Logits with -inf among them, but never in the last place."""
    logits = np.where(rng.random(shape) < 0.5, -np.inf, rng.standard_normal(shape))
    logits[..., -1] = 0
    return logits


def softmax_terms(trial):
    named, axis = trial.named, trial.command.forward.axis
    if trial.command.is_backward:
        dy, y = abs(named["dy"]), named["y"]
        return [y * (dy + (dy * y).sum(axis, keepdims=True))]
    # A rounding of the exponent is a relative error of the power, in proportion to its size.
    exponent = named["x"].max(axis, keepdims=True, initial=-np.inf) - named["x"]
    return [trial.expected[0] * (1 + np.minimum(exponent, 1000))]


samples(
    cmd.softmax,
    small=[
        *(Case(cmd.softmax(), shape) for shape in [(1,), (7,), (3, 5), (0, 3), (3, 0)]),
        *(Case(cmd.softmax(axis), (3, 4, 5)) for axis in (0, -2)),
        Case(cmd.softmax(3), (2, 1, 2, 3, 1, 2, 1, 2)),
        Case(cmd.softmax(), Operand((3, 37), scaled(60, -1000))),
        Case(cmd.softmax(), Operand((3, 37), masked), smooth=False),
    ],
    edges=[
        *(Case(cmd.softmax(), (3, size)) for size in around(4, 8, 16, 64, 1024)),
        *(Case(cmd.softmax(0), (5, size)) for size in around(8, 16, 1024)),
        *(Case(cmd.softmax(1), shape) for shape in [(1, 70001), (7001, 10), (3, 1031, 21)]),
    ],
    large=[Case(cmd.softmax(axis), (1031, 1033)) for axis in (0, 1)],
    refused=[(Case(cmd.softmax(), ()), "out of range"), (Case(cmd.softmax(2), (2, 3)), "axis 2")],
    magnitudes=softmax_terms,
)


def normalised(shape, slots="scale bias mean var", **params):
    """A call with the named optional inputs, and with "new" the optional outputs too."""
    command = cmd.batch_norm(**params)
    channels = (shape[command.axis],)
    given = {"scale": channels, "bias": channels, "mean": channels}
    given["var"] = Operand(channels, positive)
    inputs = [operand if name in slots else None for name, operand in given.items()]
    updated = [channels if "new" in slots and name in slots else None for name in ("mean", "var")]
    return Case(command, shape, *inputs, outputs=[shape, *updated])


def batch_norm_terms(trial):
    command, named = trial.command.forward, trial.named
    x = named["x"]
    axes = tuple(axis for axis in range(x.ndim) if axis != command.axis % x.ndim)

    def per_channel(name, default):
        return np.expand_dims(abs(named[name]), axes) if name in named else default

    def average(values):
        return values.mean(axes, keepdims=True) if x.size else values.sum(axes, keepdims=True)

    mean, var = per_channel("mean", 0), per_channel("var", 0)
    centre, spread = mean, var
    if command.training:
        centre, spread = average(abs(x)), average(np.square(x - average(x)))
    deviation, scale = np.sqrt(spread + command.epsilon), per_channel("scale", 1)
    unit = (abs(x) + centre) / deviation
    if not trial.command.is_backward:
        y = unit * scale + per_channel("bias", 0)
        return [y, np.ravel(mean + centre), np.ravel(var + average(np.square(x)))]
    dy = abs(named["dy"])
    through_statistics = average(dy) + unit * average(dy * unit) if command.training else 0
    dx = scale / deviation * (dy + through_statistics)
    return [dx, (dy * unit).sum(axes), dy.sum(axes), None, None]


EVERY_SLOT = "scale bias mean var new"
EDGE_SHAPES = [
    *((3, channels, 2, 3) for channels in around(8, 16)),
    *((2, 3, size) for size in (15, 17, 1023, 1025)),
    *[(5, 1025), (1025, 5), (4, 19, 31, 33)],
]

samples(
    cmd.batch_norm,
    small=[
        normalised((2, 3, 4, 5)),
        normalised((1, 3), "mean var"),
        normalised((4, 2, 3), "bias mean var new", axis=-1, training=False, epsilon=0.1),
        normalised((5,), "scale mean var", axis=0),
        normalised((0, 3, 2), EVERY_SLOT),
        normalised((2, 0, 2), EVERY_SLOT),
        normalised((2, 3, 4, 5), EVERY_SLOT, training=True),
        normalised((4, 3), "", training=True),
        normalised((2, 3), "scale var new", training=True, momentum=1, epsilon=0.1),
        normalised((3, 2, 4), "bias mean new", training=True, axis=0, momentum=0.25),
        normalised((2, 1, 2, 1, 2, 1, 2, 3), training=True, axis=-1),
        normalised((2, 0, 2), EVERY_SLOT, training=True),
    ],
    edges=[normalised(s, EVERY_SLOT, training=mode) for s in EDGE_SHAPES for mode in (False, True)],
    large=[normalised((8, 33, 57, 59), EVERY_SLOT, training=True, axis=axis) for axis in (1, -1)],
    refused=[
        (normalised((2, 3), "scale bias"), "mean and var are required"),
        (normalised((1, 3), training=True), "two values per channel"),
        (Case(cmd.batch_norm(training=True), (2, 3), (2,)), r"scale must have shape \[3\]"),
        (Case(cmd.batch_norm(training=True), (2, 3), outputs=[(2, 3), (3,)]), "new_mean needs"),
    ],
    magnitudes=batch_norm_terms,
)


def norm_terms(trial):
    command, named = trial.command.forward, trial.named
    grouping = command.grouping(named["x"].shape)
    x = named["x"].reshape(grouping.shape)

    def average(values):
        return values.sum(grouping.axes, keepdims=True) / max(
            np.prod([x.shape[a] for a in grouping.axes]), 1
        )

    def affine(name, default):
        return abs(named[name]).reshape(grouping.scale_shape) if name in named else default

    deviation = np.sqrt(average(np.square(x - command.centres * average(x))) + command.epsilon)
    unit, scale = (abs(x) + average(abs(x))) / deviation, affine("scale", 1)
    if not trial.command.is_backward:
        return [(unit * scale + affine("bias", 0)).reshape(named["x"].shape)]
    dy = abs(named["dy"]).reshape(x.shape)
    dx = (dy * scale + average(dy * scale) + unit * average(dy * scale * unit)) / deviation
    shared = tuple(axis for axis in range(x.ndim) if axis not in grouping.scaled)
    sums = [
        terms.sum(shared).reshape(command.scale_shape(named["x"].shape))
        for terms in (dy * unit, dy)
    ]
    return [dx.reshape(named["x"].shape), *sums]


def norm(command, x, slots="scale bias"):
    shape = command.scale_shape(x.shape if isinstance(x, Operand) else x)
    return Case(command, x, *(shape if slot.name in slots else None for slot in command.reads[1:]))


for declaration in (cmd.layer_norm, cmd.rmsnorm):
    samples(
        declaration,
        small=[
            norm(declaration(), (3, 37)),
            norm(declaration([2, 1], epsilon=0.1), (2, 5, 7), ""),
            norm(declaration([0, -1]), (3, 2, 4), "scale"),
            norm(declaration(0), (5, 3), "bias"),
            norm(declaration([]), (), "scale"),
            norm(declaration(), (0, 33)),
            norm(declaration(), (3, 0)),
        ],
        edges=[
            *(norm(declaration(), shape) for shape in [(17, 32), (35, 257), (2, 1025), (1, 16385)]),
            norm(declaration([-1, 1]), (3, 5, 2, 7)),
            norm(declaration(), Operand((3, 255), scaled(1, 1000))),
        ],
        large=[norm(declaration(), (515, 517))],
        refused=[
            (Case(declaration(2), (2, 3)), "axis 2"),
            (Case(declaration([0, -2]), (2, 3)), "twice"),
            (Case(declaration(), (2, 3), (1, 3)), r"scale must have shape \[3\]"),
        ],
        magnitudes=norm_terms,
    )

samples(
    cmd.group_norm,
    small=[
        norm(cmd.group_norm(2), (2, 4, 5, 7)),
        norm(cmd.group_norm(3, epsilon=0.1), (2, 3, 33), ""),
        norm(cmd.group_norm(2, axis=-1), (2, 1, 2, 1, 2, 1, 2, 6), "scale"),
        norm(cmd.group_norm(1), (3, 17), "bias"),
        norm(cmd.group_norm(2), (2, 4, 0)),
    ],
    edges=[norm(cmd.group_norm(3, axis), (2, 9, 33, 15)) for axis in (1, 2, -1)],
    refused=[
        (Case(cmd.group_norm(2), (2, 3)), "2 groups do not divide"),
        (Case(cmd.group_norm(1, -2), (2, 3)), "holds the samples"),
        (Case(cmd.group_norm(2), (2, 4), (2,)), r"scale must have shape \[4\]"),
    ],
    magnitudes=norm_terms,
)


def response_terms(trial):
    """The gradient is a direct term less those through the bases, whose sizes add."""
    if not trial.command.is_backward:
        return [abs(trial.expected[0])]
    command, dy, x = trial.command.forward, abs(trial.named["dy"]), abs(trial.named["x"])
    direct = dy * command(x, backend="reference").numpy() / x
    return [2 * direct - trial.absolute().expected[0]]


samples(
    cmd.lrn,
    small=[
        Case(cmd.lrn(3), (2, 5, 3)),
        Case(cmd.lrn(1), (2, 0, 3)),
        Case(cmd.lrn(4, 2, 0.6, 0.5), (2, 6, 2, 2)),
        Case(cmd.lrn(99, 30), (3, 4)),
    ],
    edges=[Case(cmd.lrn(5, 1), (2, 17, 5, 7))],
    refused=[(Case(cmd.lrn(3), (4,)), "axis 1 is out of range")],
    magnitudes=response_terms,
)

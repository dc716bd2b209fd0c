import itertools
import math

import numpy as np

from nnc import cmd
from tests.samples.elementwise import EDGE_SHAPES, LARGE_SHAPE
from tests.samples.record import Case, Operand, around, few_values, relative, samples, scaled

OVER_ROWS = ("mean", "sum", "none")
OVER_ELEMENTS = (*OVER_ROWS, "row_mean", "row_sum")


def fractions(rng, shape, dtype):
    return rng.uniform(0.05, 0.95, shape)


def certainties(rng, shape, dtype):
    return rng.integers(0, 2, shape)


def in_turn(commands, reductions, shapes):
    variants = zip(itertools.cycle(commands), itertools.cycle(reductions), shapes)
    return [(command.replace(reduction=way), shape) for command, way, shape in variants]


def with_every_output(command, x, other, **options):
    case = Case(command, x, other, **options)
    shape = case.inputs[0].shape
    kept = command.kept_axes(len(shape) - ("labels" in command.inputs))
    case.outputs = [shape[:kept], shape][: len(command.writes)]
    return case


def element_loss(*commands, x=None, target=None, further=(), magnitudes=relative):
    def case(command, shape):
        inputs = (Operand(shape, draw) if draw else shape for draw in (x, target))
        return with_every_output(command, *inputs)

    first = commands[0]
    shapes = [*[(3, 7)] * 5, *[(5,)] * 5, *[(2, 0)] * 5, (), (0, 3), (), (2, 1, 2, 1, 2, 2, 1, 3)]
    samples(
        type(first),
        small=[*itertools.starmap(case, in_turn(commands, OVER_ELEMENTS, shapes)), *further],
        edges=list(itertools.starmap(case, in_turn(commands, OVER_ELEMENTS, EDGE_SHAPES))),
        large=[case(first, LARGE_SHAPE)],
        refused=[
            (Case(first, (2, 3), (3,)), r"target must have shape \[2, 3\]"),
            (Case(first.replace(reduction="row_sum"), (), ()), "must have an axis"),
        ],
        magnitudes=magnitudes,
    )


def both_sides(trial):
    """The slopes towards 0 and towards 1 cancel."""
    if not trial.command.is_backward:
        return relative(trial)
    position = [slot.name for slot in trial.call.input_slots].index("target")
    target = trial.named["target"]
    with_dx = trial.replace(outputs=[trial.call.inputs[position], None])
    no, yes = (with_dx.with_input(position, np.full_like(target, t)).expected[0] for t in (0, 1))
    command, x, dloss = trial.command.forward, trial.named["x"], trial.named["dloss"]
    each = command.replace(reduction="none")
    ends = sum(each(x, np.full_like(x, t), backend="reference").numpy() for t in (0, 1))
    count = x.size / max(dloss.size, 1) if command.averages else 1
    weights = abs(dloss).reshape(dloss.shape + (1,) * (x.ndim - dloss.ndim)) / max(count, 1)
    return [(1 - target) * abs(no) + target * abs(yes), weights * ends]


element_loss(cmd.mse())
element_loss(
    cmd.smooth_l1(),
    cmd.smooth_l1(0.3),
    further=[
        Case(cmd.smooth_l1(beta, "none"), *[Operand((19,), few_values)] * 2, smooth=False)
        for beta in (0, 1)
    ],
)
element_loss(
    cmd.binary_crossentropy(),
    cmd.binary_crossentropy(2.5),
    x=fractions,
    target=fractions,
    further=[
        Case(
            cmd.binary_crossentropy(reduction=way), *[Operand((9,), certainties)] * 2, smooth=False
        )
        for way in ("none", "mean")
    ],
    magnitudes=both_sides,
)
element_loss(
    cmd.sigmoid_binary_crossentropy(),
    cmd.sigmoid_binary_crossentropy(2.5),
    target=fractions,
    further=[
        Case(
            cmd.sigmoid_binary_crossentropy(reduction="none"),
            Operand((19,), scaled(factor)),
            Operand((19,), certainties),
        )
        for factor in (10, 200)
    ],
    magnitudes=both_sides,
)


def classes(rows, *choices, dtype="int64"):
    return Operand(
        rows if type(rows) is tuple else (rows,),
        lambda rng, shape, _: rng.choice(choices, shape),
        dtype,
    )


def class_terms(trial):
    """A logarithm is accurate beside 1, and a probability beside the size of its exponent."""
    command, named = trial.command.forward, trial.named
    if isinstance(command, cmd.categorical_crossentropy):
        return relative(trial)
    x, labels = named["x"], named["labels"]
    exponent = np.minimum(x.max(-1, keepdims=True, initial=-np.inf) - x, 1000)
    are_rows, rows = labels.ndim == x.ndim, math.prod(x.shape[:-1])
    mass = labels.sum(-1, keepdims=True) + 1 if are_rows else 1
    prob = np.exp(-exponent) / np.exp(-exponent).sum(-1, keepdims=True) * (1 + exponent)
    if not trial.command.is_backward:
        sums = rows if command.reduction == "sum" else 1
        return [trial.expected[0] + sums * np.max(mass, initial=1), prob]
    ignored = 0 if are_rows else np.sum(labels == command.ignore_index)
    weights = abs(named["dloss"])[..., None] / (rows - ignored if command.averages else 1)
    dx, dlabels = (0 if each is None else abs(each) for each in trial.expected)
    return [2 * weights * mass * np.nan_to_num(prob) + dx, weights + dlabels]


def class_loss(loss, draw, *further):
    def hard(command, shape, dtype="int64"):
        ignored = () if command.ignore_index is None else [command.ignore_index] * (shape[-1] // 2)
        labels = classes(shape[:-1], *range(shape[-1]), *ignored, dtype=dtype)
        return with_every_output(command, Operand(shape, draw), labels)

    def soft(command, shape):
        return with_every_output(command, Operand(shape, draw), Operand(shape, fractions))

    variants = [loss(), loss(0.1), loss(ignore_index=-100), loss(0.2, ignore_index=1)]
    edge_shapes = [*((3, n) for n in around(4, 16, 1024)), (1025, 3), (7001, 10), (2, 70001)]
    edges = in_turn(variants, OVER_ROWS, edge_shapes)
    samples(
        loss,
        small=[
            *itertools.starmap(hard, in_turn(variants, OVER_ROWS, [(6, 5)] * 12)),
            *itertools.starmap(soft, in_turn(variants[:2], OVER_ROWS, [(4, 3)] * 6)),
            *itertools.starmap(hard, in_turn(variants[::-1], OVER_ROWS, [(2, 3, 5)] * 3)),
            soft(loss(0.1, reduction="none"), (2, 1, 3, 4)),
            hard(loss(reduction="none"), (2, 0, 3)),
            *(hard(loss(reduction=way), (0, 3)) for way in OVER_ROWS),
            hard(loss(1, ignore_index=2**40), (4, 1), "int32"),
            soft(loss(0.1), (2, 0)),
            Case(loss(ignore_index=2), Operand((3, 4), draw), classes(3, 2, dtype="int32")),
            Case(loss(), Operand((3, 4), draw), Operand((3, 4), certainties)),
            *further,
        ],
        edges=[*itertools.starmap(hard, edges), *itertools.starmap(soft, edges[::2])],
        large=[hard(loss(), (1031, 1033))],
        refused=[
            (Case(loss(), (3,), classes(3, 0)), r"\[rows, classes\]"),
            (Case(loss(), (3, 4), classes(4, 0)), r"integer labels must have shape \[3\]"),
            (Case(loss(), (2, 3, 4), classes((2, 4), 0)), r"labels must have shape \[2, 3\]"),
            (Case(loss(), (3, 4), (3,)), r"float labels must have shape \[3, 4\]"),
            (Case(loss(), (3, 4), classes(3, 0, dtype="uint8")), "labels must be int32"),
            *(
                (with_every_output(command, (3, 4), classes(3, stray)), r"lie in \[0, 4\)")
                for command in variants
                for stray in (-1, 4, 2**62)
            ),
        ],
        magnitudes=class_terms,
    )


def first_only(others):
    """Every class but the first is impossible."""
    return lambda rng, shape, dtype: np.where(np.arange(shape[1]) == 0, 0.5, np.full(shape, others))


class_loss(
    cmd.categorical_crossentropy,
    fractions,
    Case(cmd.categorical_crossentropy(), Operand((3, 4), first_only(0)), classes(3, 0)),
)
class_loss(
    cmd.softmax_crossentropy,
    scaled(2),
    Case(cmd.softmax_crossentropy(), Operand((3, 4), first_only(-np.inf)), classes(3, 0)),
    Case(cmd.softmax_crossentropy(0.1), Operand((3, 19), scaled(60, -1000)), classes(3, 0, 7)),
)

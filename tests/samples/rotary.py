import numpy as np

from nnc import cmd
from nnc.backends.reference.common.sums import sum_into
from tests.samples.record import Case, Operand, around, samples

rotary = cmd.rotary_embedding


def at(*shape, dtype="int64", last=40):
    return Operand(shape, lambda rng, shape, _: rng.integers(-3, last, shape), dtype)


def with_tables(x, table, **params):
    return Case(rotary(**params), x, None, table, table)


def rotary_terms(trial):
    """Both products of each feature. In float64, the rounding of the angle shows as well."""
    command, named = trial.command.forward, trial.named
    x, cos, sin, positions = (named.get(name) for name in ("x", "cos", "sin", "positions"))
    width, size = command.width(x.shape[-1]), 1
    a, b = command.halves(width)
    if cos is not None:
        size = max(abs(cos).max(initial=0), abs(sin).max(initial=0))
    elif trial.inputs[0].dtype == np.float64:
        last = abs(command.offset) + x.shape[-2]
        size += last if positions is None else abs(positions).max(initial=0)

    def paired(values):
        sums = abs(values)
        sums[..., a] = sums[..., b] = sums[..., a] + sums[..., b]
        return sums

    if not trial.command.is_backward:
        return [size * paired(x)]
    table = None if cos is None else np.zeros(cos.shape)
    terms = (paired(x) * paired(named["dy"]))[..., :width]
    sum_into(table, terms if cos is None or cos.shape[-1] == width else terms[..., a])
    return [size * paired(named["dy"]), None, table, table]


samples(
    rotary,
    small=[
        Case(rotary(), (2, 3, 4, 6)),
        Case(rotary(base=100, offset=7, interleaved=True), (1, 2, 3, 8)),
        Case(rotary(offset=-2, rotary_dim=4), (2, 3, 7)),
        Case(rotary(interleaved=True, rotary_dim=2), (3, 5)),
        Case(rotary(rotary_dim=0), (3, 2)),
        Case(rotary(), (2, 3, 4, 6), at(2, 4)),
        Case(rotary(rotary_dim=4), (2, 4, 6), at(1, 4, dtype="int32")),
        Case(rotary(), (2, 1, 3, 4), at(3)),
        Case(rotary(), (2, 2, 1, 4), at()),
        with_tables((2, 3, 4, 6), (4, 3)),
        with_tables((2, 3, 4, 6), (2, 1, 4, 6)),
        with_tables((2, 4, 3, 7), (2, 4, 1, 4), interleaved=True, rotary_dim=4),
        with_tables((3, 6), (3, 2), interleaved=True, rotary_dim=4),
        with_tables((3, 4), (3, 4)),
        with_tables((3, 4), (3, 1)),
        with_tables((3, 2), (2,)),
        with_tables((0, 3, 4), (3, 2)),
        with_tables((0, 3, 4), (3, 4)),
        Case(rotary(), (2, 0, 4)),
        Case(rotary(), (2, 3, 0)),
    ],
    edges=[
        *(Case(rotary(offset=5), (1, 3, 7, 2 * pairs)) for pairs in around(16, 32)),
        Case(rotary(interleaved=True, rotary_dim=66), (2, 2, 70, 80), at(2, 70)),
        Case(rotary(base=500000, offset=900000), (1, 2, 9, 128)),
        Case(rotary(), (2, 1, 9, 64), at(2, 9, last=2**24 + 9)),
        with_tables((2, 5, 67, 34), (2, 1, 67, 34)),
        with_tables((2, 5, 67, 34), (67, 17), interleaved=True),
    ],
    large=[Case(rotary(offset=3), (2, 5, 300, 96))],
    refused=[
        (Case(rotary(), (4,)), "length, depth"),
        (Case(rotary(), (2, 5)), "must be even"),
        (Case(rotary(rotary_dim=6), (2, 4)), "rotary_dim 6 exceeds"),
        (Case(rotary(), (2, 3, 4), (3,)), "positions must be int"),
        (Case(rotary(), (2, 5, 3, 4), at(5, 3)), "positions must broadcast to .2, 3."),
        (Case(rotary(offset=1), (3, 4), at(3)), "either offset or positions"),
        (Case(rotary(), (3, 4), at(3), (3, 2), (3, 2)), "either positions or cos"),
        (Case(rotary(), (3, 4), None, (3, 2)), "together"),
        (Case(rotary(), (3, 4), None, (3, 2), (3, 4)), "sin must have shape"),
        (with_tables((3, 4), (3, 3)), "cos must broadcast"),
        (with_tables((3, 4), (2, 3, 2)), "cos must broadcast"),
        (with_tables((3, 4), Operand((3, 2), dtype="float64")), "cos must be float32"),
    ],
    magnitudes=rotary_terms,
)

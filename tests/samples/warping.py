import numpy as np

from nnc import cmd
from tests.samples.record import Case, Operand, samples, scaled


def terms(trial):
    """Weights may have both signs. Their sizes sum to under 2 on each axis, and slopes to 4."""
    x, grid = (np.nan_to_num(abs(trial.named[name])) for name in ("x", "grid"))
    weights = (2 if trial.command.forward.mode == "cubic" else 1) ** grid.shape[-1]
    if not trial.command.is_backward:
        return [weights * x.max(initial=0)]
    dy = np.nan_to_num(abs(trial.named["dy"]))
    by_point = dy.sum(1)[..., None] * x.max(initial=0) * max(x.shape[2:])
    return [weights * dy.sum(tuple(range(2, dy.ndim))).max(initial=0), 2 * weights * by_point]


def grid(*shape, reach=1):
    return Operand(shape, scaled(reach))


samples(
    cmd.grid_sample,
    small=[
        Case(cmd.grid_sample(), (2, 3, 4, 5), grid(2, 3, 2, 2)),
        Case(cmd.grid_sample("cubic", "reflection"), (1, 2, 3, 4), grid(1, 2, 3, 2, reach=2)),
        Case(cmd.grid_sample("cubic", "border", True), (2, 1, 5), grid(2, 6, 1)),
        Case(
            cmd.grid_sample("linear", "reflection", True), (1, 2, 3, 1, 2), grid(1, 5, 3, reach=3)
        ),
        Case(cmd.grid_sample("nearest", "border"), (1, 2, 4, 3), grid(1, 2, 3, 2)),
        Case(cmd.grid_sample(normalized=False), (2, 2, 3, 3), grid(2, 2, reach=2)),
        Case(cmd.grid_sample(), (1, 2, 3, 3), grid(1, 0, 2, 2)),
        Case(cmd.grid_sample(), (1, 0, 3, 3), grid(1, 2, 2, 2)),
    ],
    edges=[Case(cmd.grid_sample(), (2, 3, 9, 17), grid(2, 33, 35, 2))],
    refused=[
        (Case(cmd.grid_sample(), (1, 1, 3, 3), (1, 2, 2, 3)), "grid must have shape"),
        (Case(cmd.grid_sample(), (1, 1, 0, 3), (1, 2, 2, 2)), "at least one pixel"),
    ],
    magnitudes=terms,
)

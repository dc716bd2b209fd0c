import numpy as np

from nnc import cmd
from tests.samples.record import Case, samples


def rounded_once(trial):
    """The transform runs in float64, so only that dtype sees the size of its terms."""
    source, (result,) = next(iter(trial.named.values())), trial.expected
    terms = np.nansum(abs(source), (trial.command.forward.axis, -1), keepdims=True)
    is_wide = trial.inputs[0].dtype == np.float64
    return [abs(result) + terms * (1 if is_wide else 1e-7)]


samples(
    cmd.dft,
    small=[
        Case(cmd.dft(), (2, 6, 2)),
        Case(cmd.dft(0, onesided=True), (5, 3, 1)),
        Case(cmd.dft(1, 7, inverse=True), (2, 4, 3, 2)),
        Case(cmd.dft(length=3), (2, 5, 1)),
        Case(cmd.dft(inverse=True, onesided=True), (2, 4, 2)),
        Case(cmd.dft(length=5, inverse=True, onesided=True), (6, 2)),
        Case(cmd.dft(length=34, onesided=True), (9, 1)),
        Case(cmd.dft(), (3, 1, 2)),
        Case(cmd.dft(), (0, 4, 2)),
        Case(cmd.dft(length=2), (2, 0, 1)),
    ],
    edges=[
        Case(cmd.dft(onesided=True), (3, 400, 1)),
        Case(cmd.dft(inverse=True), (2, 2 * 37 * 33, 2)),
        Case(cmd.dft(0), (257, 3, 2)),
        Case(cmd.dft(length=2 * 263, inverse=True, onesided=True), (2, 264, 2)),
    ],
    large=[Case(cmd.dft(onesided=True), (70, 1024, 1))],
    refused=[
        (Case(cmd.dft(), (4, 3)), "x must be"),
        (Case(cmd.dft(-1), (4, 2)), "must not be the last"),
        (Case(cmd.dft(inverse=True, onesided=True), (1, 2)), "too short"),
    ],
    magnitudes=rounded_once,
)

import numpy as np

from nnc import cmd
from tests.samples.record import Case, Operand, few_values, samples


def hadamard_bound(trial):
    """No determinant exceeds the product of its rows' lengths, nor does a term of its sum."""
    x = trial.named["x"]
    bound = np.maximum(np.linalg.norm(x, axis=-1), 1).prod(-1)
    return [abs(trial.named["dy"] * bound)[..., None, None] if trial.command.is_backward else bound]


samples(
    cmd.det,
    small=[
        *(Case(cmd.det(), shape) for shape in [(3, 3), (1, 1), (2, 0, 0), (0, 2, 2), (2, 2, 4, 4)]),
        Case(cmd.det(), Operand((9, 3, 3), few_values)),
    ],
    edges=[Case(cmd.det(), (67, 7, 7))],
    refused=[(Case(cmd.det(), shape), "square matrices") for shape in [(3,), (2, 3)]],
    magnitudes=hadamard_bound,
)

"""Element-wise tests, comparisons and logic."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.elementwise import binary, formula

formula(cmd.isnan, np.isnan)
formula(cmd.isinf, lambda x, positive, negative: np.isinf(x) & np.where(x > 0, positive, negative))
formula(cmd.logical_not, np.logical_not)
formula(cmd.equal, np.equal)
formula(cmd.not_equal, np.not_equal)
formula(cmd.less, np.less)
formula(cmd.less_equal, np.less_equal)
formula(cmd.greater, np.greater)
formula(cmd.greater_equal, np.greater_equal)
formula(cmd.logical_and, np.logical_and)
formula(cmd.logical_or, np.logical_or)
formula(cmd.logical_xor, np.logical_xor)


binary(
    cmd.where,
    np.where,
    lambda dy, condition, dcondition: np.where(condition, dy, 0),
    lambda dy, condition, dcondition: np.where(condition, 0, dy),
)

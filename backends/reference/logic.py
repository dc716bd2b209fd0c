"""Element-wise tests, comparisons and logic."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward
from nnc.backends.reference.elementwise import formula
from nnc.backends.reference.sums import sum_into
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import Array

formula(cmd.isnan, np.isnan)
formula(cmd.isinf, lambda x, positive, negative: np.isinf(x) & np.where(x > 0, positive, negative))
formula(cmd.logical_not, np.logical_not)
formula(cmd.where, np.where)
formula(cmd.equal, np.equal)
formula(cmd.not_equal, np.not_equal)
formula(cmd.less, np.less)
formula(cmd.less_equal, np.less_equal)
formula(cmd.greater, np.greater)
formula(cmd.greater_equal, np.greater_equal)
formula(cmd.logical_and, np.logical_and)
formula(cmd.logical_or, np.logical_or)
formula(cmd.logical_xor, np.logical_xor)


@backward(cmd.where)
def _where_backward(
    command: Forward,
    dy: Array,
    condition: Array,
    dcondition: None,
    da: Array | None,
    db: Array | None,
) -> None:
    sum_into(da, np.where(condition, dy, 0))
    sum_into(db, np.where(condition, 0, dy))

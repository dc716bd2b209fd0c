"""Bitwise commands."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.elementwise import formula

formula(cmd.bitwise_and, np.bitwise_and)
formula(cmd.bitwise_or, np.bitwise_or)
formula(cmd.bitwise_xor, np.bitwise_xor)
formula(cmd.bitwise_not, np.invert)
formula(cmd.left_shift, np.left_shift)
formula(cmd.right_shift, np.right_shift)

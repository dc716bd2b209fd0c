"""Sizes that are unknown until a plan sees its inputs.

A `Dim` is a polynomial over named dimensions, so shape rules compute with it as with an int.
Comparing one is never true: a rule written as `if size < 1: raise` lets it pass, and runs again
on real numbers when the plan is specialised. `at_most` tells what holds for all sizes.
"""

from nnc.core.dims.arithmetic import (
    below,
    differ,
    divides,
    larger,
    nonzero_or,
    product,
    scaled,
    smaller,
)
from nnc.core.dims.bounds import at_most
from nnc.core.dims.broadcasting import broadcast, simplest
from nnc.core.dims.evaluation import evaluate, mentioned, substitute
from nnc.core.dims.parsing import parse
from nnc.core.dims.terms import Dim, Size, is_float, is_name

__all__ = [
    "Dim",
    "Size",
    "at_most",
    "below",
    "broadcast",
    "differ",
    "divides",
    "evaluate",
    "is_float",
    "is_name",
    "larger",
    "mentioned",
    "nonzero_or",
    "parse",
    "product",
    "scaled",
    "simplest",
    "smaller",
    "substitute",
]

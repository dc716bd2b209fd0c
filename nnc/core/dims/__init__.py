"""Symbolic sizes: dimensions such as "batch" that are unknown until a plan sees its inputs.

A `Dim` is a polynomial with integer coefficients, so shape rules compute with it as with an int.
Its variables, called factors, are names and the operations that a polynomial cannot express, such
as `n//2` or `min(n, 512)`. Every operation simplifies its result, so that equal sizes usually get
equal text, and that text stays short however many layers a model has. Graph files and checkpoints
store the text, so it must not change.

Within nnc, comparing a `Dim` with `<` or `>` always gives False. A check written as
`if size < 1: raise` therefore passes, and runs again on real numbers when the plan is specialised.
Use `at_most` to ask what holds for every value of the names.

    terms         the representation, and its text
    bounds        interval analysis
    piecewise     a canonical form for nested minima and maxima of one variable
    arithmetic    sums, quotients, minima and maxima, simplified with the two above
    broadcasting  the broadcast of two sizes
    floats        sizes that are computed through floating-point arithmetic
    ordering      what `<` and `>` give to nnc, to shape rules and to other programs
    observation   the values that a traced function gets, and their guards
    evaluation    substitution of values for names
    parsing       the inverse of `str`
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
from nnc.core.dims.evaluation import evaluate, mentioned, names, substitute
from nnc.core.dims.observation import equal, in_shape_rule, observer, traced_value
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
    "equal",
    "evaluate",
    "in_shape_rule",
    "is_float",
    "is_name",
    "larger",
    "mentioned",
    "names",
    "nonzero_or",
    "observer",
    "parse",
    "product",
    "scaled",
    "simplest",
    "smaller",
    "substitute",
    "traced_value",
]

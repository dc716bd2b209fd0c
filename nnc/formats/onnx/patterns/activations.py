"""GELU and swish. GELU is compared as a polynomial, so its steps may come in any order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol

# Maps each monomial to its coefficient. A monomial is its sorted letters: "gx", or "xxx" for x³.
Polynomial: TypeAlias = Mapping[str, float]

_SLOPE = math.sqrt(2 / math.pi)
_GATES: dict[object, tuple[cmd.gelu, Polynomial]] = {
    cmd.erf(): (cmd.gelu(), {"x": math.sqrt(0.5)}),
    cmd.tanh(): (cmd.gelu("tanh"), {"x": _SLOPE, "xxx": _SLOPE * 0.044715}),
}
_GATED = {"x": 0.5, "gx": 0.5}
# How far a model's constants may be from the true ones: a few roundings in its dtype.
_TOLERANCES = {DType.BFLOAT16: 1e-2, DType.FLOAT16: 2e-3, DType.FLOAT32: 1e-6, DType.FLOAT64: 1e-14}
_GATE_DEPTH = 3
_POLYNOMIAL_DEPTH = 6


def gelu(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches `x/2 · (1 + g)`, where the gate `g` is the erf or the tanh of a polynomial in `x`."""
    if not isinstance(matcher.operation(y), cmd.mul | cmd.ewdiv | cmd.add):
        return None
    nearby = [s for s in matcher.ancestors(y, _GATE_DEPTH) if s.spec == y.spec]
    for gate in (s for s in nearby if isinstance(matcher.operation(s), cmd.erf | cmd.tanh)):
        command, argument = _GATES[matcher.operation(gate)]
        (inner,) = matcher.inputs(gate, matcher.operation(gate))
        for x in nearby:
            outer_fits = _equals(matcher, y, {gate: "g", x: "x"}, _GATED)
            if outer_fits and _equals(matcher, inner, {x: "x"}, argument):
                return matcher.builder.apply(command, x)
    return None


def swish(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    for x, gate in matcher.commuted(y, cmd.mul()):
        if x in matcher.inputs(gate, cmd.sigmoid()):
            return matcher.builder.apply(cmd.swish(), x)
    return None


def _equals(
    matcher: PatternMatcher, y: Symbol, letters: Mapping[Symbol, str], wanted: Polynomial
) -> bool:
    found = _as_polynomial(matcher, y, letters, _POLYNOMIAL_DEPTH)
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(math.isclose(found[t], wanted[t], rel_tol=_TOLERANCES[y.dtype]) for t in wanted)
    )


def _as_polynomial(
    matcher: PatternMatcher, y: Symbol, letters: Mapping[Symbol, str], depth: int
) -> Polynomial | None:
    """Expands `y` as a polynomial in the symbols that have letters, or returns None."""
    if y in letters:
        return {letters[y]: 1}
    if (number := matcher.scalar(y)) is not None:
        return {"": number}
    command = matcher.operation(y)
    if not depth or command not in (cmd.add(), cmd.mul(), cmd.ewdiv(), cmd.pow()):
        return None
    operands = [_as_polynomial(matcher, x, letters, depth - 1) for x in matcher.inputs(y, command)]
    a, b = operands[0], operands[-1]
    if len(operands) != 2 or a is None or b is None:
        return None
    constant = b.get("") if len(b) == 1 else None
    match command:
        case cmd.add():
            return _collect([*a.items(), *b.items()])
        case cmd.mul():
            return _times(a, b)
        case cmd.ewdiv() if constant:
            return _times(a, {"": 1 / constant})
        case cmd.pow() if constant in (2, 3):
            return _times(a, a if constant == 2 else _times(a, a))
    return None


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect(("".join(sorted(p + q)), a[p] * b[q]) for p in a for q in b)


def _collect(terms: Iterable[tuple[str, float]]) -> Polynomial:
    totals: defaultdict[str, float] = defaultdict(float)
    for term, coefficient in terms:
        totals[term] += coefficient
    return totals

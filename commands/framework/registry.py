"""Commands by name: the built-in ones, those registered since, and those of installed packages."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from nnc.commands.framework.base import Forward, is_built_in
from nnc.core import plugins
from nnc.core.errors import Error, ParameterError, brief, suggestion

D = TypeVar("D", bound=type[Forward])

ENTRY_POINTS = "nnc.commands"

# nnc added these commands after its first release. Other programs and packages may already register
# commands with these names, so theirs replace the built-in ones.
_OVERRIDABLE = frozenset(
    """
    dimension
    recurrent
    abs arange argmax_pool atan ceil concat cos cumsum detach elu equal erf flip floor
    gather_elements gather_nd greater greater_equal hard_sigmoid hard_swish isinf isnan less
    less_equal log_softmax logical_and logical_not logical_or logical_xor lrn mish mod neg not_equal
    one_hot permute pow prelu reciprocal reduce_logsumexp rotary_embedding round scatter_elements
    scatter_nd sign sin softplus strided_sum sub tan tile top_k trilu trunc_div where
    convolution_integer dequantize dynamic_quantize gemm_integer quantize acos acosh asin asinh
    atan2 atanh bitcast bitwise_and bitwise_not bitwise_or bitwise_xor cosh cumprod det expm1
    left_shift log1p logcumsumexp right_shift sinh
    dft grid_sample roi_pool
    """.split()  # noqa: SIM905
)

_declarations: dict[str, type[Forward]] = {}
registered: Mapping[str, type[Forward]] = MappingProxyType(_declarations)


def register(declaration: D) -> D:
    """Makes a command known by its name, to `nnc.command` and to graph files."""
    if not is_built_in(declaration):  # tests check the built-in ones, to save start-up time
        from nnc.commands.framework.validation import check_declaration

        check_declaration(declaration)
        if _is_overridable(declaration.name):
            _declarations[declaration.name] = declaration
    if _declarations.setdefault(declaration.name, declaration) is not declaration:
        raise ParameterError(f"a command named {declaration.name!r} is already registered")
    return declaration


def _is_overridable(name: str) -> bool:
    return name in _OVERRIDABLE and is_built_in(registered[name])


def known_names() -> list[str]:
    """Lists all command names, including those of installed packages, without importing these."""
    return sorted({*registered, *plugins.offered(ENTRY_POINTS)})


def declaration_of(name: object) -> type[Forward]:
    if not isinstance(name, str) or not (name in registered or _load(name)):
        raise ParameterError(f"unknown command {brief(name)}{suggestion(name, known_names())}")
    if _is_overridable(name) and name in plugins.likely_offered(ENTRY_POINTS):
        _load(name)
    return registered[name]


def _load(name: str) -> bool:
    before = dict(registered)
    try:
        found = plugins.load(ENTRY_POINTS, name)
    except Error:
        for new in registered.keys() - before:  # their kernels may not have been registered
            del _declarations[new]
        _declarations.update(before)
        raise
    if found and name not in registered:
        raise ParameterError(f"the entry point {name!r} registers no command of that name")
    return found


def command(name: str, /, **params: Any) -> Forward:
    """Returns the command called `name`, with these parameters."""
    return declaration_of(name)(**params)

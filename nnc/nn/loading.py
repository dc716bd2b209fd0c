"""Copies a checkpoint's values into a module's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnc.commands.conversion import datatype_conversion
from nnc.commands.framework import rules
from nnc.core.creation import from_dlpack, tensor
from nnc.core.errors import DTypeError, GraphError, brief, error_context, suggestion
from nnc.core.tensor import Tensor, raw_array
from nnc.execute import cmd_exec
from nnc.ir.variables import Variable
from nnc.runtime.parameters import Parameter
from nnc.runtime.store import ParameterStore

_MOST_NAMES = 5


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_values(
    saved: Mapping[str, Parameter],
    known: Mapping[str, Parameter],
    values: Mapping[str, Any],
    strict: bool,
) -> UnmatchedKeys:
    """Loads all or nothing. `saved` are expected, and the others in `known` are allowed."""
    if not isinstance(values, Mapping):
        raise GraphError(f"expected a mapping from names to tensors, found {brief(values)}")
    targets = {**known, **saved}
    given = {name: targets[name] for name in values if name in targets}
    # Checkpoints often hold a tied weight under only one of its names.
    loaded = {parameter.variable for parameter in given.values()}
    unmatched = UnmatchedKeys(
        [name for name, parameter in saved.items() if parameter.variable not in loaded],
        [name for name in values if name not in targets and not _is_batch_count(name, targets)],
    )
    if strict and any(unmatched):
        raise GraphError(_explained(unmatched))
    copies: dict[Variable, Tensor] = {}
    for name, parameter in given.items():
        with error_context(f"parameter {name!r}"):
            copy = _converted(values[name], parameter)
            twin = copies.setdefault(parameter.variable, copy)
            if twin is not copy and raw_array(twin).tobytes() != raw_array(copy).tobytes():
                first = next(other for other in given if given[other] is parameter)
                raise GraphError(f"it is tied to {first!r}, but their values differ")
    ParameterStore().replace(copies)
    return unmatched


def _is_batch_count(name: object, targets: Mapping[str, Parameter]) -> bool:
    """True for the counter in PyTorch's norms, which only its `momentum=None` reads."""
    prefix, found, rest = str(name).rpartition("num_batches_tracked")
    return bool(found) and not rest and f"{prefix}running_mean" in targets


def _converted(value: Any, parameter: Parameter) -> Tensor:
    """Returns a copy on the host, since a value may be a parameter that is about to change."""
    if hasattr(value, "detach") and not isinstance(value, Tensor):
        value = from_dlpack(value.detach())  # a tensor of PyTorch, of any dtype and on any device
    if isinstance(value, Tensor):
        copy = value.read_only().copy("cpu")
    else:
        copy = tensor(value, None if hasattr(value, "dtype") else parameter.dtype)
    rules.require_shape("its value", copy.layout.spec, parameter.shape)
    if copy.dtype is not parameter.dtype:
        if not (copy.dtype.is_float and parameter.dtype.is_float):
            raise DTypeError(f"its value must be {parameter.dtype}, found {copy.dtype}")
        (copy,) = cmd_exec(datatype_conversion(parameter.dtype), [copy])
    return copy


def _explained(unmatched: UnmatchedKeys) -> str:
    missing, unexpected = unmatched
    problems = [f"{_listed(missing)} missing"] if missing else []
    if unexpected:
        hint = suggestion(unexpected[0], missing) if len(unexpected) == 1 else ""
        problems.append(f"{_listed(unexpected)} unknown{hint}")
    return f"the names do not match the module's, as strict=True asks: {', and '.join(problems)}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"{', '.join(map(repr, names[:_MOST_NAMES]))}{more} {'are' if names[1:] else 'is'}"

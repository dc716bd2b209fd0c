"""Errors that say what to write for an attribute of PyTorch or NumPy that nnc lacks."""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn

from nnc.core.dtypes import DType
from nnc.core.errors import missing_attribute

_GRADIENTS = "use nnc.grad(f) or nnc.value_and_grad(f), or in a graph Graph.backward"
_AS_FUNCTIONS = """
    abs broadcast_to ceil cos erf exp flip floor isfinite isinf isnan log log_softmax logsumexp
    matmul maximum minimum pow reciprocal roll sigmoid sign sin softmax sort split sqrt square tanh
    tile tril triu where
"""
_FOR_METHODS = {
    **{name: f"use the function nnc.{name}" for name in _AS_FUNCTIONS.split()},
    **dict.fromkeys(["backward", "grad", "requires_grad", "requires_grad_"], _GRADIENTS),
    "bool": "use x.astype('bool')",
    "chunk": "use nnc.split(x, count, axis)",
    "clamp": "use x.clip(min, max)",
    "clone": "use x.copy()",
    "copy_": "use x[...] = y",
    "cpu": "use x.to('cpu')",
    "cuda": "use x.to('cuda')",
    "dim": "use x.ndim",
    "double": "use x.astype('float64')",
    "expand_as": "use nnc.broadcast_to(x, y.shape)",
    "fill_": "use x[...] = value",
    "float": "use x.astype('float32')",
    "gather": "use nnc.take_along_axis(x, indices, axis)",
    "half": "use x.astype('float16')",
    "long": "use x.astype('int64')",
    "masked_fill": "use nnc.where(mask, value, x)",
    "norm": "use nnc.linalg.norm(x)",
    "numel": "use x.size",
    "relu": "use cmd.relu()(x)",
    "repeat_interleave": "use x.repeat(count, axis)",
    "t": "use x.T",
    "topk": "use nnc.top_k(x, k)",
    "type_as": "use x.astype(y.dtype)",
    "unbind": "use nnc.unstack(x, axis)",
    "unsqueeze": "use nnc.expand_dims(x, axis) or x[:, None]",
    "zero_": "use x[...] = 0",
}
_FOR_NNC = {
    **{str(dtype): f"a dtype is written as text, {dtype!r}" for dtype in DType},
    **{name: f"use math.{name}" for name in ("inf", "nan", "pi")},
    "autograd": _GRADIENTS,
    "newaxis": "use None",
    "no_grad": "gradients are recorded only inside nnc.grad, where x.detach() stops them",
    "optim": "use nnc.Optimizer(module, cmd.adamw())",
}
_IN_SUBMODULES = """
    linalg.norm nn.Module nn.Parameter random.categorical random.integers random.normal
    random.permutation random.uniform
"""


def missing_from_nnc(name: str, known: Collection[str], commands: Collection[str]) -> Exception:
    from nnc.core.spellings import synonyms

    names, meant = [*known, *_IN_SUBMODULES.split()], [name, *synonyms(name)]
    advice, command = _FOR_NNC.get(name), next((each for each in meant if each in commands), None)
    if command and not any(each in names for each in meant):
        advice = f"use the command, as in cmd.{command}(...)(x)"
    if advice:
        return AttributeError(f"module 'nnc' has no attribute {name!r}: {advice}")
    return missing_attribute("nnc", name, names)


class _Absent:
    """An attribute that only explains its absence. A `__getattr__` would slow every lookup."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        message = f"{owner.__name__!r} object has no attribute {self._name!r}"
        raise AttributeError(f"{message}: {_FOR_METHODS[self._name]}")


def explain_absent_methods(owner: type) -> None:
    """Gives `owner` the errors for methods that it lacks, and keeps those out of `dir`."""
    for name in _FOR_METHODS:
        setattr(owner, name, _Absent(name))

    def listed(self: object) -> list[str]:
        absent = {name for name in _FOR_METHODS if not hasattr(type(self), name)}
        return [name for name in object.__dir__(self) if name not in absent]

    owner.__dir__ = listed  # type: ignore[method-assign,assignment]

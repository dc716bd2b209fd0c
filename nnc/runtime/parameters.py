"""Parameters: variables that are also tensors, for modules and their graphs to share.

Commands and NumPy see a parameter as read-only. Its own in-place operators write through the
parameter store, which is how plans learn that their packed copies are out of date. Writes keep the
memory, so views stay valid.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

from nnc.commands.communication import data_transfer
from nnc.commands.conversion import datatype_conversion
from nnc.commands.framework.parameters import checked, flag
from nnc.core.creation import tensor
from nnc.core.dtypes import Array, DType
from nnc.core.errors import DTypeError, GraphError, ParameterError, brief
from nnc.core.layout import Layout
from nnc.core.storage import Export
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.ir.shared import SharedTensor, current_trace
from nnc.ir.variables import Contents, Variable
from nnc.runtime.store import ParameterStore, store_of, writable_alias

T = TypeVar("T")


def _in_place(name: str) -> Any:
    def operator(self: StoredTensor, *operands: object) -> object:
        result = self.overwrite(lambda alias: getattr(alias, name)(*operands))
        return result if result is NotImplemented else self

    return operator


def _traced(name: str) -> Any:
    """Makes a method that takes a view. In a trace it adds a node, so sizes may be named."""

    def method(self: StoredTensor, *arguments: object, **options: object) -> object:
        if (trace := current_trace()) is None:
            return getattr(Tensor, name)(self, *arguments, **options)
        return getattr(trace.graph.capture(self), name)(*arguments, **options)

    return method


def _require_no_trace(receiver: str) -> None:
    if current_trace():
        raise GraphError(
            f"a graph cannot follow a parameter into {receiver}, and would miss its changes: "
            "compute on it with nnc's functions"
        )


class StoredTensor(SharedTensor):
    """A parameter, or a view of one."""

    __slots__ = ("name", "variable")

    __getitem__, view, reshape = map(_traced, ("__getitem__", "view", "reshape"))
    permute, expand = map(_traced, ("permute", "expand"))
    __setitem__, __iadd__, __isub__ = map(_in_place, ("__setitem__", "__iadd__", "__isub__"))
    __imul__, __itruediv__, __ipow__ = map(_in_place, ("__imul__", "__itruediv__", "__ipow__"))
    __ifloordiv__, __imod__ = map(_in_place, ("__ifloordiv__", "__imod__"))
    __imatmul__, __iand__ = map(_in_place, ("__imatmul__", "__iand__"))
    __ior__, __ixor__ = map(_in_place, ("__ior__", "__ixor__"))
    __ilshift__, __irshift__ = map(_in_place, ("__ilshift__", "__irshift__"))

    def overwrite(self, action: Callable[[Tensor], T]) -> T:
        """Calls `action` with a writable view of these elements, and has every plan notice."""
        if trace := current_trace():
            if trace.follows_modes:
                trace.graph.capture(self)
                return action(writable_alias(self))
            raise GraphError(
                "a graph has no assignments, so its module cannot write to a parameter"
            )

        def write() -> T:
            self.whole()
            return action(writable_alias(self))

        return store_of(self.variable).overwrite([self.variable], write)

    def copy(self, device: str | None = None) -> Any:
        if (trace := current_trace()) is None:
            return super().copy(device)
        return trace.graph.add(data_transfer(), [self])

    @property
    def __array_priority__(self) -> float:
        """Makes NumPy leave `array * parameter` to the parameter, which adds a node in a trace."""
        return math.inf if current_trace() else super().__array_priority__

    def __repr__(self) -> str:
        return repr(self.read_only())

    def _export(self, receiver: str) -> Export:
        _require_no_trace(receiver)
        return super()._export(receiver)

    def _elements(self) -> Array:
        _require_no_trace("Python's numbers")
        return super()._elements()

    def _with_layout(self, layout: Layout, start: int = 0) -> Tensor:
        view = _View(self._storage, layout, self.offset + start, False)
        view.variable, view.name, view.source = self.variable, self.name, self
        return view


class _View(StoredTensor):
    # The source keeps the parameter alive, without which the variable might move to new memory.
    __slots__ = ("source",)
    source: StoredTensor

    def __reduce__(self) -> tuple[Any, ...]:
        return self.read_only().__reduce__()


class Parameter(StoredTensor):
    """A copy of `data` that training changes, and that every graph in which it is used shares.

    `name` is what a graph calls it if no module does. `trainable` is `requires_grad` by nnc's name.
    """

    __slots__ = ()

    def __init__(
        self,
        data: object,
        requires_grad: bool = True,
        *,
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ParameterError(f"a name must be text, and not empty, found {brief(name)}", "name")
        own = data.read_only().copy() if isinstance(data, Tensor) else tensor(data)
        self.name = name
        self._own(Variable(own.read_only()))
        self.trainable = checked("requires_grad", requires_grad, flag) and trainable

    @classmethod
    def of(cls, variable: Variable, name: str | None = None) -> Parameter:
        """The one parameter that stands for `variable`, which is made if there is none."""

        def find() -> Parameter:
            if not isinstance(parameter := variable.owner, Parameter):
                parameter = cls.__new__(cls)
                parameter.name = name
                parameter._own(variable)  # noqa: SLF001
            return parameter

        return store_of(variable).hold(find)

    @property
    def trainable(self) -> bool:
        """Whether gradients are taken for this parameter, and optimisers change it."""
        return self.variable.trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        if checked("trainable", trainable, flag) and not self.dtype.is_float:
            raise DTypeError(
                f"only floats can be trained, found {self.dtype}: pass trainable=False"
            )
        self.variable.trainable = bool(trainable)

    requires_grad = trainable

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.trainable = requires_grad
        return self

    def follow_variable(self) -> None:
        now = self.variable.tensor
        Tensor.__init__(self, now.storage, now.layout, now.offset, False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the variable's identity, so graphs that are copied along still share it."""
        return type(self).of, (self.variable, self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({super().__repr__()})"

    def _own(self, variable: Variable) -> None:
        self.variable, variable.owner = variable, self
        self.follow_variable()


class Buffer(Parameter):
    """A tensor of a module that is saved, moved and shared, but not trained."""

    __slots__ = ()

    def __init__(self, data: object, *, name: str | None = None) -> None:
        super().__init__(data, False, name=name)


def move(parameters: list[Parameter], device: str | None, dtype: DType | None) -> None:
    """Gives parameters another device, and those of floats another dtype, all or none."""
    moved = {}
    for parameter in parameters:
        old = new = parameter.variable.tensor
        if dtype not in (None, old.dtype) and old.dtype.is_float:
            (new,) = cmd_exec(datatype_conversion(dtype), [old])
        if (new := new.to(device or old.device)) is not old:
            moved[parameter] = new.read_only()

    def exchange() -> None:
        for parameter, new in moved.items():
            if new.dtype is parameter.dtype:
                parameter.variable.tensor = new
            else:
                _retire(parameter.variable, new.dtype)
                parameter._own(Variable(new, parameter.trainable))  # noqa: SLF001

    ParameterStore().overwrite([parameter.variable for parameter in moved], exchange)


class _Converted:
    """Takes the place of a variable's tensor, since its graphs were built for the old dtype."""

    is_used = True

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def unpack(self) -> Tensor:
        raise GraphError(
            f"a module has converted its parameters to {self._dtype} since this graph or "
            "optimiser was made from it: make a new one"
        )


def _retire(variable: Variable, dtype: DType) -> None:
    contents = Contents(tensor(0), is_pinned=True)
    contents.kept = _Converted(dtype)
    variable.contents, variable.owner = contents, None

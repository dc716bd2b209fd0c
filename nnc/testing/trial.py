"""A call with values in it, and the answer that it must give."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nnc.commands.framework import slots
from nnc.commands.framework.base import Call, Command
from nnc.core import creation
from nnc.core.dtypes import Array, DTypeLike
from nnc.core.errors import DTypeError
from nnc.core.shapes import Spec, concrete
from nnc.core.tensor import Tensor
from nnc.execute import Operands, cmd_exec
from nnc.testing.arrays import generator, is_close, noise, poison, rounded, spec_of, wide, widened


class Target(NamedTuple):
    """A place where commands run."""

    backend: str | None
    device: str

    def tensor(self, data: Any, dtype: DTypeLike | None = None) -> Tensor:
        return creation.tensor(data, dtype, device=self.device)

    def execute(
        self, command: Command, inputs: Operands, outputs: Operands | None = None
    ) -> tuple[Any, ...]:
        return cmd_exec(command, inputs, outputs, backend=self.backend)


def read(tensor: Tensor) -> Array:
    return tensor.to("cpu").numpy()


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    title: str
    command: Command
    inputs: list[Array | None]
    outputs: list[Spec | None]

    @functools.cached_property
    def call(self) -> Call:
        return self.command.resolve(list(map(spec_of, self.inputs)), self.outputs)

    @functools.cached_property
    def expected(self) -> list[Any]:
        """The reference's outputs, in float64 so that they are not rounded.

        A command that insists on its dtypes, as a conversion does, keeps them.
        """
        outputs = [y and np.empty(concrete(y.shape), wide(y.dtype)) for y in self.outputs]
        try:
            cmd_exec(self.command, list(map(widened, self.inputs)), outputs, backend="reference")
        except DTypeError:
            return self.run(Target("reference", "cpu"))
        return outputs

    def magnitude(self, output: int) -> ArrayLike:
        """The size of the terms that an output's elements are summed from."""
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_input(self, position: int, array: Array | None) -> Self:
        return self.replace(inputs=[*self.inputs[:position], array, *self.inputs[position + 1 :]])

    def backward(self, results: Sequence[Any] | None = None, *, complete: bool = False) -> Self:
        """The trial of all gradients, after a forward that gave `results`, or what is expected.

        Unless `complete`, it has only the inputs that it needs.
        """
        rng, call = generator(self.title, "gradients"), self.call
        fixed = {slot.name for slot in slots.parse(self.command.forward.no_gradient)}
        gradients = [
            rounded(noise(rng, concrete(spec.shape), spec.dtype), spec.dtype)
            if spec and slot.name not in fixed
            else None
            for slot, spec in zip(call.output_slots, call.outputs, strict=True)
        ]
        results = self.expected if results is None else results
        results = [y and rounded(results[i], y.dtype) for i, y in enumerate(call.outputs)]
        sources = [*self.inputs, *[None] * (len(call.inputs) - len(self.inputs))]
        if self.command.forward.fans_out:
            sources = [None] * len(sources)
        auxiliary = {slot.name for slot in slots.parse(self.command.forward.auxiliary)}
        fixed |= {
            slot.name
            for slot, spec in zip(call.input_slots, call.inputs, strict=True)
            if slot.name in auxiliary and spec and not spec.dtype.is_float
        }
        outputs = [
            None if slot.name in fixed else spec
            for slot, spec in zip(call.input_slots, call.inputs, strict=True)
        ]
        inputs = [*gradients, *sources, *results]
        title, command = f"backward of {self.title}", self.command.backward
        trial = self.replace(title=title, command=command, inputs=inputs, outputs=outputs)
        needed = [spec and array for spec, array in zip(trial.call.inputs, inputs, strict=True)]
        return trial if complete else trial.replace(inputs=needed)

    def run(self, target: Target) -> list[Array | None]:
        """The outputs on dense operands."""
        inputs = [None if array is None else target.tensor(array) for array in self.inputs]
        outputs = [spec and target.tensor(poison(spec)) for spec in self.outputs]
        with self.blamed():
            target.execute(self.command, inputs, outputs)
        return [None if tensor is None else read(tensor) for tensor in outputs]

    def check(self, results: Sequence[Array | None]) -> None:
        """Compare an array for each output, or None to pass over it, with what is expected."""
        for index, (found, spec) in enumerate(zip(results, self.outputs, strict=True)):
            if found is None:
                continue
            name = f"{self.title}: {self.call.output_slots[index].name}"
            if spec is None or spec_of(found) != spec:
                raise AssertionError(f"{name} is {spec_of(found)} and should be {spec}")
            expected = self.expected[index]
            wrong = found != rounded(expected, spec.dtype)
            if spec.dtype.is_float and wrong.any():
                wrong &= ~is_close(found, expected, self.magnitude(index))
            if wrong.any():
                first = tuple(np.argwhere(wrong)[0].tolist())
                raise AssertionError(
                    f"{name} is wrong in {wrong.sum()} of {wrong.size} places; "
                    f"at {first} it is {found[first]} and should be {expected[first]}"
                )

    @contextlib.contextmanager
    def blamed(self, detail: str = "") -> Iterator[None]:
        """Names this trial in any failure, since one test runs many."""
        try:
            yield
        except BaseException as error:
            error.add_note(f"in {self.title} {detail}")
            raise

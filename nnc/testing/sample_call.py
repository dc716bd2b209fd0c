"""A command with sample inputs, and the reference outputs that a backend must reproduce."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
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
from nnc.testing import arrays
from nnc.testing.arrays import is_close, is_float, poison, rounded, spec_of, wide, widened


class Target(NamedTuple):
    """A backend and a device to test on."""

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
class SampleCall:
    title: str
    command: Command
    inputs: list[Array | None]
    outputs: list[Spec | None]
    given_magnitude: Callable[[int], ArrayLike] | None = None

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
        """Returns the size of the terms that an output is summed from, which scales its tolerance.

        By default it is the largest finite value among the float inputs and that output.
        """
        if self.given_magnitude:
            return self.given_magnitude(output)
        floats = filter(is_float, map(widened, (*self.inputs, self.expected[output])))
        sizes = [abs(array[np.isfinite(array)]) for array in floats if array is not None]
        return float(max(size.max(initial=0) for size in sizes))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_input(self, position: int, array: Array | None) -> Self:
        return self.replace(inputs=[*self.inputs[:position], array, *self.inputs[position + 1 :]])

    def backward(self, results: Sequence[Any] | None = None, *, complete: bool = False) -> Self:
        """Returns a sample of the backward for all gradients, with random gradients of the outputs.

        `results` are the forward's outputs, by default the expected ones. Inputs that the backward
        does not read are left out, unless `complete` is set.
        """
        rng = arrays.generator(self.title, "gradients")
        call, forward = self.call, self.command.forward
        fixed = {slot.name for slot in slots.parse(forward.no_gradient)}
        auxiliary = {slot.name for slot in slots.parse(forward.auxiliary)}
        gradients = [
            rounded(arrays.noise(rng, concrete(spec.shape), spec.dtype), spec.dtype)
            if spec and slot.name not in fixed
            else None
            for slot, spec in zip(call.output_slots, call.outputs, strict=True)
        ]
        results = self.expected if results is None else results
        results = [y and rounded(results[i], y.dtype) for i, y in enumerate(call.outputs)]
        sources = [] if forward.fans_out else list(self.inputs)
        sources += [None] * (len(call.inputs) - len(sources))
        outputs: list[Spec | None] = []
        for slot, spec in zip(call.input_slots, call.inputs, strict=True):
            is_label = slot.name in auxiliary and spec and not spec.dtype.is_float
            outputs.append(None if is_label or slot.name in fixed else spec)
        inputs = [*gradients, *sources, *results]
        title, command = f"backward of {self.title}", self.command.backward
        sample = self.replace(title=title, command=command, inputs=inputs, outputs=outputs)
        needed = [spec and array for spec, array in zip(sample.call.inputs, inputs, strict=True)]
        return sample if complete else sample.replace(inputs=needed)

    def run(self, target: Target) -> list[Array | None]:
        """Runs the command on dense operands, and returns its outputs."""
        inputs = [None if array is None else target.tensor(array) for array in self.inputs]
        outputs = [spec and target.tensor(poison(spec)) for spec in self.outputs]
        with self.noting_failures():
            target.execute(self.command, inputs, outputs)
        return [None if tensor is None else read(tensor) for tensor in outputs]

    def check(self, results: Sequence[Array | None]) -> None:
        """Compares the outputs with the expected ones. An entry of None is skipped."""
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
    def noting_failures(self, detail: str = "") -> Iterator[None]:
        """Adds this sample's title to any exception, since one test runs many samples."""
        try:
            yield
        except BaseException as error:
            error.add_note(f"in {self.title} {detail}")
            raise

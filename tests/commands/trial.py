"""A sample call with values in it, and the answer that it must give."""

import dataclasses
import functools

import numpy as np

import nnc
import nnc.testing.sample_call
from nnc.core.shapes import Spec
from nnc.testing.arrays import generator as generator
from nnc.testing.arrays import is_close as is_close
from nnc.testing.arrays import is_float, rounded, spec_of, widened
from nnc.testing.arrays import poison as poison
from tests.samples import SAMPLES
from tests.samples.record import FLOATS, Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Trial(nnc.testing.sample_call.SampleCall):
    """Takes its tolerances from the command's samples."""

    has_narrow_products: bool = False
    """Whether the factors of a command's inner products are rounded to its operands' 16 bits."""

    def on(self, target):
        """CUDA's attention hands its weights to cuBLAS in the dtype of the values."""
        if target.device == "cpu" or self.command.name != "scaled_dot_product_attention":
            return self
        return self.replace(has_narrow_products=self.inputs[0].itemsize == 2)

    @property
    def named(self):
        """The inputs by slot name, with floats widened."""
        pairs = zip(self.call.input_slots, self.inputs, strict=False)
        return {slot.name: widened(array) for slot, array in pairs if array is not None}

    @functools.cached_property
    def magnitudes(self):
        with np.errstate(all="ignore"):
            return SAMPLES[self.command.name].magnitudes(self)

    def magnitude(self, output):
        return self.magnitudes[output]

    def absolute(self, *names):
        """This trial with the signs taken off its factors and float inputs, or off those named."""
        forward = self.command.forward
        factors = {k: abs(v) for k, v in forward.params.items() if k in ("alpha", "beta")}
        forward = forward.replace(**factors)
        inputs = [
            abs(array) if is_float(array) and (slot.name in names or not names) else array
            for slot, array in zip(self.call.input_slots, self.inputs, strict=False)
        ]
        command = forward.backward if self.command.is_backward else forward
        return self.replace(command=command, inputs=inputs)


def draw_inputs(case, dtype, repeating=False):
    """With `repeating`, each input has stride 0 along a random axis."""
    rng, arrays = generator(case, dtype), []
    for operand in case.inputs:
        array = operand and operand.draw(rng, operand.shape, operand.dtype or dtype)
        array = operand and rounded(array, operand.dtype or dtype)
        if repeating and operand and operand.shape and not operand.steady:
            before = (slice(None),) * rng.integers(array.ndim)
            array = np.broadcast_to(array[*before, -1:], array.shape)
        arrays.append(array)
    return arrays


def draw(case, dtype, backward=False, repeating=False):
    """A command that lacks `dtype`, as logic lacks floats, gets the last one that it has."""
    dtypes = SAMPLES[case.command.name].dtypes
    dtype = dtype if dtype in dtypes else dtypes[-1]
    inputs = draw_inputs(case, dtype, repeating)
    outputs = case.outputs and [shape_spec(shape, dtype) for shape in case.outputs]
    call = case.command.resolve(list(map(spec_of, inputs)), outputs)
    trial = Trial(f"{case} in {dtype}", case.command, inputs, list(call.outputs))
    return trial.backward() if backward else trial


@functools.cache
def small_trials(operation, dtype="float32", repeating=False):
    name, _, backward = operation.partition(".")
    if backward:
        return [trial.backward() for trial in small_trials(name, dtype, repeating)]
    cases = [case for case in SAMPLES[name].small if dtype in FLOATS or not case.floats_only]
    return [draw(case, dtype, repeating=repeating) for case in cases]


@functools.lru_cache(maxsize=1)
def edge_trials(operation):
    name, _, backward = operation.partition(".")
    return [draw(case, "float32", bool(backward)) for case in SAMPLES[name].edges]


DIFFERENTIABLE = [name for name in SAMPLES if getattr(nnc.cmd, name).backward_reads]
BACKWARDS = [f"{name}.backward" for name in DIFFERENTIABLE]
OPERATIONS = sorted([*SAMPLES, *BACKWARDS])


def dtypes_of(operation):
    if operation in SAMPLES:
        return SAMPLES[operation].dtypes
    record = SAMPLES[operation.partition(".")[0]]
    return [dtype for dtype in FLOATS if dtype in record.dtypes or not record.converts]


def shape_spec(shape, dtype):
    if isinstance(shape, Operand):
        shape, dtype = shape.shape, shape.dtype
    # True asks the command to infer the spec.
    return shape if shape in (None, True) else Spec(shape, nnc.DType(dtype))


WRITERS = [operation for operation in OPERATIONS if any(small_trials(operation)[0].outputs)]

"""Builds graphs of quantised operands, and compares their plans with the reference backend."""

import numpy as np
import pytest

from nnc import cmd
from nnc.backends import base
from nnc.backends.cpu import available_isas, backend_for
from nnc.backends.cpu.builder import CpuBuilder
from nnc.commands.quantization import grouped_shape
from tests.graph.helpers import operations, results

# Each instruction set, and again without the features that this processor adds to it.
BACKENDS = [f"cpu:{isa}" for isa in available_isas()] + [
    f"cpu:{isa}:plain" for isa in available_isas() if backend_for(isa).features
]
on_every_kernel = pytest.mark.parametrize("backend", BACKENDS)


def random_codes(rng, shape, dtype):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


def entries(g, rng, name, shape, dtype, offset, bits=8, scale="float32"):
    """Returns a scale and an offset. Scales are powers of 2, so that most sums are exact."""
    made = [g.constant(f"{name}.scale", np.asarray(2.0 ** rng.integers(-8, -5, shape), scale))]
    if offset == "zero":
        zero = np.asarray(rng.integers(0, 2**bits, shape) - (dtype == "int8") * 2 ** (bits - 1))
        made.append(g.constant(f"{name}.zero", zero.astype(dtype)))
    elif offset == "minimum":
        made.append(
            g.constant(f"{name}.minimum", np.asarray(rng.integers(-9, 9, shape) / 16, scale))
        )
    return made


def weight(
    g,
    rng,
    shape,
    name="w",
    dtype="int8",
    bits=8,
    axis=-1,
    group=None,
    per=None,
    offset=None,
    **more,
):
    """A dequantised weight with a scale for each `group`, for each index of `per`, or for all."""
    stored = grouped_shape(shape, axis, 2 if bits == 4 else None)
    spread = () if per is None else tuple(n if i == per else 1 for i, n in enumerate(shape))
    spread = grouped_shape(shape, axis, group) if group else spread
    codes = g.parameter(name, random_codes(rng, stored, dtype))
    decoder = cmd.dequantize(bits, axis, group, shape[axis] if bits == 4 else None, "float32")
    return g.add(decoder, [codes, *entries(g, rng, name, spread, dtype, offset, bits, **more)])


def coded_input(g, rng, feed, name, shape, dtype="uint8", offset="zero"):
    feed[name] = random_codes(rng, shape, dtype)
    operands = [g.input(name, shape, dtype), *entries(g, rng, name, (), dtype, offset)]
    return g.add(cmd.dequantize(), operands)


def float_input(g, rng, feed, name, shape):
    feed[name] = (rng.integers(-8, 9, shape) / 4).astype(np.float32)
    return g.input(name, shape)


def assert_agrees(g, backend, feed, nodes=None, rtol=2e-6):
    """Floats must agree to `rtol` of the largest one, and integers exactly."""
    plan = g.compile(backend=backend)
    if nodes is not None:
        views = ("reshape", "permute", "slice")
        assert [name for name in operations(plan) if name not in views] == nodes
    found = results(plan, **feed)
    for name, wanted in results(g.compile(backend="reference", optimize=False), **feed).items():
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found[name], wanted, 0, rtol * largest, strict=True)
        else:
            np.testing.assert_array_equal(found[name], wanted, strict=True)
    return plan


def forget_lowerings():
    base._implementations_changed.fire()


def kernels_of(monkeypatch):
    """Returns a list that receives the name of each kernel that is planned from now on."""
    names, launch = [], CpuBuilder.launch

    def noting(self, kernel, real, struct, fields, *operands):
        is_coded = struct == "nnc_quantized_contract"
        names.append(("dots" if "microkernels" in fields else "decoding") if is_coded else kernel)
        launch(self, kernel, real, struct, fields, *operands)

    forget_lowerings()
    monkeypatch.setattr(CpuBuilder, "launch", noting)
    return names

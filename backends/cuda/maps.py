"""Element-wise work: one formula, a fused pass of several, or one formula on many tensors."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

from nnc.backends.axes import (
    DTYPE_CODES,
    Axis,
    axes_of,
    coalesce,
    dtype_codes,
    loop_nest,
    scalar_fields,
    single,
    transposed_axis,
)
from nnc.backends.lowering.primitives import Epilogue, Map, Primitives, compute_dtype
from nnc.backends.lowering.recorder import Instruction, allocate_tiles, pass_operands
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cuda.builder import CudaBuilder

REAL = DType.FLOAT32
# The formulas of multi_tensor.cu.
_MULTI_TENSOR = ("copy", "finite_or_zero", "sgd", "momentum_sgd", "adam", "amsgrad", "rmsprop")


def opcode(formula: str | None) -> int | None:
    """Returns the `nnc_cuda_opcode` of a formula, or None if only its own kernel can run it."""
    return getattr(lib, f"NNC_CUDA_OP_{formula}", None)


def _loops(shape: Sequence[int], operands: Sequence[Region]) -> list[Axis]:
    return coalesce(axes_of(shape, operands), by=0) or [single(len(operands))]


def emit(builder: CudaBuilder, job: Map) -> None:
    formula, real, outputs, inputs, scalars = job
    operands = [*outputs, *inputs]
    inner, *outer = _loops(outputs[0].shape, operands)
    if builder.joins_launches and not outer and _emit_joinable(builder, job, inner):
        return
    fields: dict[str, object] = {"dtypes": dtype_codes(operands)}
    rows = transposed_axis(inner, outer, operands)
    if formula is None and rows and min(inner.size, rows.size) >= 8:
        outer.remove(rows)
        tiles = [inner.tiles(lib.NNC_CUDA_TILE), rows.tiles(lib.NNC_CUDA_TILE), *outer]
        fields |= {"columns": inner, "rows": rows, "tiles": loop_nest(tiles)}
        builder.launch("transpose", real, "nnc_cuda_transpose", fields, *operands)
    else:
        fields |= {
            "inner": inner,
            "outer": loop_nest(outer),
            "scalars": scalar_fields(scalars, real),
        }
        builder.launch(f"formula_{formula or 'copy'}", real, "nnc_cuda_map", fields, *operands)


def _emit_joinable(builder: CudaBuilder, job: Map, axis: Axis) -> bool:
    formula, operands = job.formula or "copy", [*job.outputs, *job.inputs]
    is_dense = all(
        step in (0, x.dtype.itemsize) for step, x in zip(axis.strides, operands, strict=True)
    )
    if not (is_dense and job.real is REAL and formula in _MULTI_TENSOR and axis.size < 2**31):
        return False
    shared = {
        "dtypes": tuple(dtype_codes(operands)),
        "strides": axis.strides,
        "scalars": tuple(job.scalars),
    }
    most = min(lib.NNC_CUDA_TENSORS, lib.NNC_CUDA_TENSOR_OPERANDS // len(operands))
    kernel, fields = f"multi_tensor_{formula}", {**shared, "size": axis.size}
    builder.launch_joinable(kernel, "nnc_cuda_tensor_map", fields, operands, most, repr(shared))
    return True


def fits_one_pass(maps: Sequence[Map], internal: Container[int]) -> bool:
    dtypes = {region.dtype for each in maps for region in each.outputs}
    if maps[0].real is not REAL or not all(opcode(each.formula) for each in maps):
        return False
    instructions, slots = allocate_tiles(maps, *pass_operands(maps, internal))
    return (
        all(dtype.is_float or dtype is DType.BOOL for dtype in dtypes)
        and len(instructions) <= lib.NNC_CUDA_FUSED_STEPS
        and slots <= lib.NNC_CUDA_FUSED_SLOTS
    )


def emit_pass(builder: Primitives, maps: Sequence[Map], internal: Container[int]) -> None:
    outputs, inputs = pass_operands(maps, internal)
    operands, (instructions, slots) = [*outputs, *inputs], allocate_tiles(maps, outputs, inputs)
    inner, *outer = _loops(maps[0].outputs[0].shape, operands)
    fields = {
        "inner": inner,
        "outer": loop_nest(outer),
        "dtypes": dtype_codes(operands),
        "output_count": len(outputs),
        "operand_count": len(operands),
        "slot_count": slots,
        "step_count": len(instructions),
        "steps": list(map(_step, instructions)),
    }
    builder.launch("fused", REAL, "nnc_cuda_fused", fields, *operands)


def _step(instruction: Instruction) -> dict[str, Any]:
    formula, dtype, slots, scalars = instruction
    return {
        "opcode": opcode(formula or "rounding"),
        "dtype": DTYPE_CODES[dtype],
        "slots": slots,
        "scalars": list(scalars),
    }


def emit_epilogue(builder: Primitives, c: Region, product: Region, epilogue: Epilogue) -> bool:
    """Emits additions and an activation as one pass, or returns False if they need no fusion."""
    addends, activation = epilogue
    if not (addends and activation) or activation.formula == "relu":
        return False
    if compute_dtype(c.dtype) is not REAL or not c.size:
        return False
    add = Map(f"floored_sum_{1 + len(addends)}", REAL, [product], [product, *addends], [-math.inf])
    emit_chain(builder, [add, Map(activation.formula, REAL, [c], [product], activation.scalars)])
    return True


def emit_chain(builder: Primitives, maps: Sequence[Map]) -> None:
    """Emits maps of which each one's first input is the result of the one before.

    Only the last result is needed. The others are stored only if one pass cannot take all the maps.
    """
    chain: list[Map] = []
    for number, each in enumerate(maps, 1):
        inputs = [*chain[-1].outputs, *each.inputs[1:]] if chain else each.inputs
        outputs = (
            each.outputs if number == len(maps) else [Region(-number, 0, each.outputs[0].layout)]
        )
        chain.append(each._replace(outputs=outputs, inputs=inputs))
    internal = range(-len(maps), 0)
    if len(maps) > 1 and fits_one_pass(chain, internal):
        emit_pass(builder, chain, internal)
    else:
        for each in maps:
            builder.emit_map(each)

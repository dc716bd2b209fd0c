"""Plans the time loop of a recurrent layer, which native/cpu/recurrence.c explains."""

from __future__ import annotations

from nnc.backends.cpu.panels import packed_panels
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import Recurrence
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.native import lib


def emit(builder: CpuPrimitives, job: Recurrence, saves: bool) -> bool:
    if not _suits(builder, job):
        return False
    real, gates, hidden = job.y.dtype, len(job.command.gates), job.h.shape[-1]
    weights = [packed_panels(builder, w.permute((0, 2, 1)), 1, real) for w in _by_gate(job)]
    biases = [
        builder.converted(cell.b_hh, real, (0,))
        if cell.b_hh
        else builder.filled((gates * hidden,), real, 0)
        for cell in job.cells
        if job.command.cell == "gru"
    ]
    _launch(builder, "recurrence", job, {"saves": saves}, weights, biases)
    return True


def emit_gradient(builder: CpuPrimitives, job: Recurrence, dgates: Region) -> bool:
    if not _suits(builder, job):
        return False
    weights = [packed_panels(builder, w, 1, job.y.dtype) for w in _by_gate(job)]
    _launch(builder, "recurrence_gradient", job, {"dgates": _strides(dgates)}, weights, [dgates])
    return True


def _by_gate(job: Recurrence) -> list[Region]:
    """Each direction's w_hh as a square matrix for each gate."""
    hidden = job.h.shape[-1]
    return [cell.w_hh.reshape((len(job.command.gates), hidden, hidden)) for cell in job.cells]


def _suits(builder: CpuPrimitives, job: Recurrence) -> bool:
    """Packing weights that change from run to run does not pay for a single step."""
    packing_pays = job.y.shape[0] > 1 or builder.is_constant(job.cells[0].w_hh)
    return job.command.is_standard and not job.command.proj_size and job.y.size > 0 and packing_pays


def _launch(
    builder: CpuPrimitives,
    kernel: str,
    job: Recurrence,
    own_fields: dict[str, object],
    weights: list[Region],
    others: list[Region],
) -> None:
    command, (directions, batch, hidden), steps = job.command, job.h.shape, job.y.shape[0]
    name = f"rnn_{command.functions[0].name}" if command.cell == "rnn" else command.cell
    fields = {
        "cell": getattr(lib, f"NNC_{name.upper()}"),
        "directions": directions,
        "steps": steps,
        "batch": batch,
        "hidden": hidden,
        "gate_count": len(command.gates),
        "gate_places": list(map(command.gates.index, command.replace(gate_order="pytorch").gates)),
        "reverses": command.reverses,
        "y": _strides(job.y.reshape((steps, batch, directions, hidden)).permute((2, 0, 1, 3))),
        "saved": _strides(job.saved),
        "cache_bytes": builder.library.cache_bytes,
        **own_fields,
    }
    lengths = job.lengths and builder.dense_input(job.lengths, DType.INT64)
    operands = job.y, job.saved, job.h, job.c, lengths, weights[0], weights[-1], *others
    builder.launch(kernel, job.y.dtype, "nnc_recurrence", fields, *operands)


def _strides(rows: Region) -> list[int]:
    return [stride * rows.dtype.itemsize for stride in rows.strides[:3]]

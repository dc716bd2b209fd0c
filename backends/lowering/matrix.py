"""Matrix products, as contractions over the axes [*batch, row, column, depth]."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.common.maps import unbroadcast
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, LinearGradients, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region


class ProductAxes:
    """Views each operand of one product, or its gradient, on the contraction's axes."""

    def __init__(self, command: cmd.gemm, a: Region, b: Region) -> None:
        self._command = command
        self._has_rows, self._has_columns = a.rank > 1, b.rank > 1
        self._rank = max(a.rank, b.rank, 2) + 1

    def left(self, a: Region) -> Region:
        a = _swapped(a) if self._command.transpose_a else a
        return self._padded(a[..., None, :])

    def right(self, b: Region) -> Region:
        b = b if self._command.transpose_b else _swapped(b)
        return self._padded(b[..., None, :, :] if self._has_columns else b)

    def result(self, y: Region) -> Region:
        y = y if self._has_columns else y[..., None]
        y = y if self._has_rows else y[..., None, :]
        return self._padded(y[..., None])

    def _padded(self, region: Region) -> Region:
        return region[(None,) * (self._rank - region.rank)]


def _swapped(x: Region) -> Region:
    return x if x.rank == 1 else x.permute((*range(x.rank - 2), x.rank - 1, x.rank - 2))


@lowerings.forward(cmd.gemm)
def _gemm(
    builder: Primitives,
    command: cmd.gemm,
    a: Region,
    b: Region,
    bias: Region | None,
    y: Region,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    axes = ProductAxes(command, a, b)
    epilogue = epilogue.plus(bias).viewed(y.shape, axes.result)
    builder.contract(axes.result(y), axes.left(a), axes.right(b), epilogue)


@lowerings.backward(cmd.gemm)
def _gemm_backward(
    builder: Primitives,
    command: cmd.gemm,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
    dbias: Region | None,
) -> None:
    layer = _as_linear_layer(command, dy, a, b, da, db)
    if not (layer and builder.emit_linear_gradients(layer)):
        axes = ProductAxes(command, a, b)
        if da:
            builder.contract(axes.left(da), axes.result(dy), axes.right(b))
        if db:
            builder.contract(axes.right(db), axes.left(a), axes.result(dy))
    if dbias:
        unbroadcast(builder, dbias, dy)


def _as_linear_layer(
    command: cmd.gemm, dy: Region, a: Region, b: Region, da: Region | None, db: Region | None
) -> LinearGradients | None:
    """Returns the gradients' operands as matrices, if the batch axes can join the rows."""
    if command.transpose_a or b.rank != 2 or not (dy.size and (da or db)):
        return None
    rows = dy.size // dy.shape[-1]
    if not all(x.layout.reshape((rows, x.shape[-1])) for x in (dy, a, da) if x):
        return None
    if command.transpose_b:
        b, db = _swapped(b), db and _swapped(db)
    dy, a = (x.reshape((rows, x.shape[-1])) for x in (dy, a))
    return LinearGradients(dy, a, b, da and da.reshape(a.shape), db)

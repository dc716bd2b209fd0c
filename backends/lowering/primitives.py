"""The primitives that commands are lowered to. They take any view and any dtype.

The main ones are `map` (an element-wise formula), `reduce`, `contract` (a GEMM over any axes) and
`for_each` (a kernel that all devices share). A backend subclasses `Primitives` and implements the
`emit_...` methods.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nnc.backends.builder import Builder
from nnc.backends.callbacks import emit_python
from nnc.backends.generator import GENERATOR
from nnc.backends.libraries import SharedLibrary
from nnc.backends.region import Region
from nnc.backends.structs import new_struct
from nnc.commands.geometry.windows import Slide
from nnc.commands.recurrence import CellWeights, recurrent
from nnc.core.dtypes import Array, DType
from nnc.core.layout import Layout
from nnc.core.storage import host_array
from nnc.core.traced import larger


class Activation(NamedTuple):
    """A formula of one input, with its scalars."""

    formula: str
    scalars: tuple[float, ...] = ()


class Epilogue(NamedTuple):
    """The additions and the activation that are applied to a product before it is stored."""

    addends: tuple[Region, ...] = ()
    """At most two regions. They broadcast to the result, and may be the same view as it."""
    activation: Activation | None = None

    def plus(self, addend: Region | None) -> Epilogue:
        return self._replace(addends=(addend, *self.addends)) if addend else self

    def viewed(self, shape: Sequence[int], view: Callable[[Region], Region]) -> Epilogue:
        """Returns the epilogue for a `view` of a result that has `shape`."""
        return self._replace(addends=tuple(view(a.broadcast_to(shape)) for a in self.addends))


class LinearGradients(NamedTuple):
    """The gradients of `y = x·w`, where all three are matrices. At least one is wanted."""

    dy: Region
    x: Region
    w: Region
    dx: Region | None
    dw: Region | None


class UnitStrideConv(NamedTuple):
    """A convolution with one group, stride 1 and no dilation, which Winograd can compute.

    `y[n, k, *o] = Σ w[k, c, *t]·x[n, c, *(firsts + o + t)]`, with zeros outside `x`.
    """

    y: Region
    x: Region
    w: Region
    firsts: tuple[int, ...]
    present: Region | None = None
    """A mask like `w`. It is 0 at taps that are only zero fill, which must not propagate a NaN."""


class Depthwise(NamedTuple):
    """A convolution, or its transpose, with one filter for each channel: `w` is [channel, *tap]."""

    y: Region
    x: Region
    w: Region
    slides: Sequence[Slide]
    transposed: bool = False


class Expansion(NamedTuple):
    """A 1×1 convolution that makes the input of a depthwise one: `w` is [output, input]."""

    w: Region
    bias: Region | None
    activation: Activation | None


class Recurrence(NamedTuple):
    """The time loop of `cmd.recurrent`. All but the weights have the compute dtype and dense rows.

    For the gradient, `y` holds `dy`, and `h` and `c` hold the gradients of the states.
    """

    command: recurrent
    cells: Sequence[CellWeights[Region]]
    y: Region
    """[time, batch, features of all directions]"""
    saved: Region
    """[direction, time, batch, part]. Its gates start as the projection of the input."""
    h: Region
    """Dense, like `c`. Both are updated in place."""
    c: Region
    lengths: Region | None


class Map(NamedTuple):
    """`outputs = formula(*inputs, *scalars)`, computed in `real`. No formula means a copy."""

    formula: str | None
    real: DType
    outputs: Sequence[Region]
    inputs: Sequence[Region]
    scalars: Sequence[float]


class Reduction(NamedTuple):
    """`out = root(combined terms / divisor)`. `out` has size 1 on the axes that are reduced."""

    reducer: str
    out: Region
    x: Region
    y: Region | None = None
    centre: Region | None = None
    """Broadcasts to `out`."""
    divisor: float = 1
    root: bool = False
    results: int = 1
    """The number of results. The later ones follow `out` in memory, which must then be dense."""

    @property
    def combiner(self) -> str:
        """The reducer that joins partial results of this one."""
        return _COMBINERS.get(self.reducer, "sum")

    @property
    def wide(self) -> DType:
        return wide_dtype(self.x.dtype)


_COMBINERS = {
    **dict.fromkeys(("max", "any_nan", "unit"), "max"),
    **dict.fromkeys(("min", "first_tie"), "min"),
    **dict.fromkeys(("prod", "nonzero_prod"), "prod"),
}
NO_EPILOGUE = Epilogue()
# The dtype of statistics and other intermediate sums.
WIDE = DType.FLOAT64
_TASK_ELEMENTS = 16384


@functools.lru_cache(maxsize=256)
def compute_dtype(*dtypes: DType) -> DType:
    """Returns the dtype in which arithmetic on these dtypes is done."""
    if DType.FLOAT64 in dtypes:
        return DType.FLOAT64
    if any(dtype.is_float for dtype in dtypes):
        return DType.FLOAT32
    return DType.UINT64 if DType.UINT64 in dtypes else DType.INT64


def wide_dtype(dtype: DType) -> DType:
    """Returns the 64-bit dtype in which sums and products of `dtype` accumulate."""
    return WIDE if dtype.is_float else compute_dtype(dtype)


class Primitives(Builder):
    """Lowerings call the public methods, which handle edge cases and then call `emit_...`."""

    slab_bytes = 16 << 20
    """Bounds working memory: larger images are padded and convolved a slab at a time."""
    run_length = 1024
    """The number of adjacent elements that one item of `for_each` should take: a power of 2."""
    row_check = "require_range"
    """The kernel that checks the indices of a gather. A device may report its answer late."""

    def map(
        self, formula: str, y: Region | Sequence[Region], inputs: Sequence[Region], *scalars: float
    ) -> None:
        """`y = formula(*inputs, *scalars)`, where `y` may be several regions of one shape.

        Inputs broadcast, and may be the very same views as outputs.
        """
        outputs = [y] if isinstance(y, Region) else y
        if outputs[0].size:
            real = compute_dtype(*(region.dtype for region in (*outputs, *inputs)))
            self.emit_map(Map(formula, real, outputs, inputs, scalars))

    def for_each(
        self,
        kernel: str,
        real: DType,
        struct: str,
        fields: dict[str, Any],
        count: int,
        cost: int,
        *operands: Region | None,
    ) -> None:
        """Runs a kernel of shared/item_kernels.h on `count` items of about `cost` elements each."""
        if count:
            items = (count, larger(_TASK_ELEMENTS // larger(cost, 1), 1))
            self.launch(kernel, real, struct, {**fields, "items": items}, *operands)

    def require_range(
        self,
        name: str,
        values: Region,
        low: float,
        high: float,
        rule: str = "",
        kernel: str = "require_range",
    ) -> None:
        """Makes the run fail, before any later step writes, unless `values` lie in [low, high).

        The message says that `name` must lie in that range, or must follow `rule` if one is given.
        """
        if values.size:
            with self.scope():
                self.emit_range_check(values, ((low, high), name.encode(), rule.encode()), kernel)

    def random_key(self) -> Region:
        """Returns two int64 from the process's generator, which differ from run to run."""
        key = self.scratch((2,), DType.INT64)
        self.emit(self.library.symbol("entropy", DType.FLOAT32, "nnc_kernel"), GENERATOR, key)
        return key

    def on_host(self, dense: Region, function: Callable[[Array], None]) -> None:
        """Emits a host callback that changes a dense region in place, after the earlier steps."""

        def step(addresses: list[int]) -> None:
            function(host_array(addresses[0], dense.layout, writable=True))

        emit_python(self, step, [dense])

    def copy(self, y: Region, x: Region) -> None:
        """Broadcasts and converts `x` into `y`. Emits nothing if they are the same object."""
        if y is x:
            return
        if x.dtype is y.dtype and x.dtype.itemsize >= 4:
            carrier = DType.FLOAT32 if x.dtype.itemsize == 4 else DType.FLOAT64
            x, y = x.reinterpreted(carrier), y.reinterpreted(carrier)
        if y.size and y != x:
            self.emit_map(Map(None, compute_dtype(x.dtype), [y], [x], ()))

    def fill(self, y: Region, value: float) -> None:
        self.map("fill", y, [], bool(value) if y.dtype is DType.BOOL else value)

    def reduce(self, reducer: str, out: Region, x: Region, **options: Any) -> None:
        """Reduces `x` into `out`. The options are the fields of `Reduction`."""
        reduction = Reduction(reducer, out, x, **options)
        if x.size:
            with self.scope():
                self.emit_reduce(reduction)
        else:
            self.fill(out, int(reduction.combiner == "prod") if reduction.divisor else math.nan)

    def moments(self, x: Region, centre: Region, y: Region | None = None) -> Region:
        """Returns Σ(x - centre), Σ(x - centre)², and with `y` also Σy and Σ(x - centre)·y.

        They are stacked on a new first axis, and run over the axes on which `centre` has size 1.
        """
        reducers = ("deviations", "squares", "weights", "products")[: 4 if y else 2]
        order = (0, *(axis + 1 for axis in x.layout.order))
        sums = self.scratch((len(reducers), *centre.shape), WIDE, order)
        if x.size:
            with self.scope():
                self.emit_sums(reducers, Reduction("sum", sums[0], x, y, centre))
        else:
            self.fill(sums, 0)
        return sums

    def contract(self, c: Region, a: Region, b: Region, epilogue: Epilogue = NO_EPILOGUE) -> None:
        """`c = epilogue(Σ a·b)`, summed over the axes on which `c` has size 1.

        All three have one rank, and `a` and `b` broadcast. Views that overlap themselves must
        have the compute dtype already.
        """
        if c.size == 0:
            return
        with self.scope():
            if a.size and b.size:
                self.emit_contract(c, a, b, epilogue)
            else:
                self.apply_epilogue(c, self.filled(c.shape, compute_dtype(c.dtype), 0), epilogue)

    def apply_epilogue(self, c: Region, product: Region, epilogue: Epilogue) -> None:
        """Applies an epilogue that no kernel has fused.

        `product` is scratch, and is overwritten.
        """
        addends, activation = epilogue
        floors = activation == Activation("relu")
        rest = None if floors and addends else activation
        if addends:
            floor = 0 if floors else -math.inf
            formula = f"floored_sum_{1 + len(addends)}"
            self.map(formula, product if rest else c, [product, *addends], floor)
        if rest:
            self.map(rest.formula, c, [product], *rest.scalars)
        elif not addends:
            self.copy(c, product)

    def like(self, model: Region, dtype: DType | None = None) -> Region:
        """Allocates scratch memory with the shape and axis order of `model`."""
        return self.scratch(model.shape, dtype or model.dtype, model.layout.order)

    def filled(self, shape: Sequence[int], dtype: DType, value: float) -> Region:
        region = self.scratch(shape, dtype)
        self.fill(region, value)
        return region

    def arange(self, count: int, real: DType) -> Region:
        """Returns a vector of 0, 1, 2 and so on, as float32, float64 or int64."""
        region = self.scratch((count,), real)
        self.for_each("number_columns", real, "nnc_bare_items", {}, count, 1, region)
        return region

    def copied(self, x: Region, dtype: DType, order: Sequence[int] | None = None) -> Region:
        """Returns a dense copy, with its axes in `order`, or row-major."""
        region = self.scratch(x.shape, dtype, order)
        self.copy(region, x)
        return region

    def reshaped(self, x: Region, shape: Sequence[int]) -> Region:
        """Returns `x` in `shape`: a view if the strides allow one, and else a copy."""
        return (x if x.layout.reshape(shape) else self.copied(x, x.dtype)).reshape(shape)

    def dense_input(self, x: Region, dtype: DType, order: Sequence[int] | None = None) -> Region:
        """Returns `x` if it is dense in this dtype and order, and else such a copy."""
        fits = x.layout.same_places(Layout.dense(x.shape, dtype, order))
        return x if fits else self.copied(x, dtype, order)

    @contextlib.contextmanager
    def dense_output(
        self, y: Region, dtype: DType, order: Sequence[int] | None = None
    ) -> Iterator[Region]:
        """Yields `y` if it is dense in this dtype and order, and else scratch to copy to `y`."""
        if y.layout.same_places(Layout.dense(y.shape, dtype, order)):
            yield y
        else:
            yield (stand_in := self.scratch(y.shape, dtype, order))
            self.copy(y, stand_in)

    def converted(self, x: Region, dtype: DType, order: Sequence[int] | None = None) -> Region:
        """Returns `x` as `dtype`, and dense in `order` if that is given.

        A constant is converted once, ahead of all runs.
        """
        if x.dtype is dtype and order is None:
            return x
        layout = Layout.dense(x.shape, dtype, x.layout.order if order is None else order)
        return self.packed(x, layout, _copy, _copy_back)

    def mapped(
        self, formula: str, dtype: DType, inputs: Sequence[Region], *scalars: float
    ) -> Region:
        """Runs `map` into new scratch memory with the shape and order of the first input."""
        region = self.like(inputs[0], dtype)
        self.map(formula, region, inputs, *scalars)
        return region

    def reduced(
        self, reducer: str, shape: Sequence[int], dtype: DType, x: Region, **options: Any
    ) -> Region:
        """Runs `reduce` into new scratch memory."""
        region = self.scratch(shape, dtype, x.layout.order)
        self.reduce(reducer, region, x, **options)
        return region

    def launch(
        self, kernel: str, real: DType | None, struct: str, fields: object, *operands: Region | None
    ) -> None:
        """Emits the device's `kernel` for a compute dtype. Its arguments are a C `struct`."""
        function = self.library.symbol(kernel, real, "nnc_kernel")
        self.emit(function, new_struct(struct, fields), *operands)

    @property
    def library(self) -> SharedLibrary:
        raise NotImplementedError

    def emit_map(self, job: Map) -> None:
        raise NotImplementedError

    def emit_reduce(self, job: Reduction) -> None:
        raise NotImplementedError

    def emit_range_check(self, values: Region, check: object, kernel: str) -> None:
        """`check` has the fields of an `nnc_range_check`. A device may make a single pass."""
        shape = [1] * values.rank
        ends = [self.reduced(end, shape, DType.FLOAT64, values) for end in ("min", "max")]
        self.launch(kernel, DType.INT64, "nnc_range_check", check, *ends)

    def emit_sums(self, reducers: Sequence[str], job: Reduction) -> None:
        """Runs `job` for each reducer, into consecutive outputs. A device may fuse the passes."""
        for index, reducer in enumerate(reducers):
            out = job.out.viewed(job.out.layout, index * job.out.size)
            self.reduce(reducer, out, job.x, y=job.y, centre=job.centre)

    def emit_contract(self, c: Region, a: Region, b: Region, epilogue: Epilogue) -> None:
        raise NotImplementedError

    def emit_linear_gradients(self, job: LinearGradients) -> bool:
        """Emits both gradients, or returns False if two contractions would do as well."""
        return False

    def stages_rows(self, real: DType, length: int, count: int) -> bool:
        """Returns True if a row kernel can hold `count` rows, and so convert their dtypes itself.

        A device that can return True has `staged_...` kernels, which take `nnc_cuda_staged_rows`.
        """
        return False

    def prefers_winograd(self, job: UnitStrideConv, gradient: bool, worth: float = 1) -> bool:
        """Returns True if Winograd is faster than `worth` times a direct convolution of `job`.

        A device that can return True implements the next two methods. They get a channels-last `x`.
        """
        return False

    def emit_winograd(self, job: UnitStrideConv, epilogue: Epilogue) -> None:
        raise NotImplementedError

    def emit_winograd_gradient(self, job: UnitStrideConv, accumulates: bool) -> None:
        """Writes the gradient of the filters to `job.w`, or adds it. `job.y` holds `dy`."""
        raise NotImplementedError

    def emit_depthwise(self, job: Depthwise, epilogue: Epilogue) -> bool:
        """Emits a depthwise kernel, or returns False if the device has none for `job`."""
        return False

    def emit_grouped(self, job: Depthwise, epilogue: Epilogue) -> bool:
        """As `emit_depthwise` for a plain convolution in groups of as many inputs as outputs.

        `job.w` is [group, output channel, input channel, *tap].
        """
        return False

    def emit_expanded_depthwise(
        self, job: Depthwise, expansion: Expansion, epilogue: Epilogue
    ) -> bool:
        """As `emit_depthwise`, where `job.x` is the input of `expansion`."""
        return False

    def emit_depthwise_gradient(self, job: Depthwise) -> bool:
        """Emits the filters' gradient into `job.w`, or returns False. `job.y` holds `dy`."""
        return False

    def emit_recurrence(self, job: Recurrence, saves: bool) -> bool:
        """Emits a whole time loop as one kernel, or returns False if the device has none for it."""
        return False

    def emit_recurrence_gradient(self, job: Recurrence, dgates: Region) -> bool:
        """Emits backpropagation through time as one kernel, or returns False."""
        return False

    def emit_gather(
        self, y: Region, x: Region, indices: Region, rows: int, row_stride: int
    ) -> None:
        """`y = x[indices·row_stride]`, where `x` and int64 `indices` broadcast to `y`.

        `x` is the first of `rows` rows, and negative indices count from the end. If `rows` is 0,
        indices are plain offsets from `x`, and may be negative.
        """
        raise NotImplementedError

    def emit_scatter(self, dx: Region, dy: Region, indices: Region, weights: Region | None) -> None:
        """Sets each row of `dx` to the weighted sum of the rows of `dy` whose indices name it.

        Rows lie along the first axis. `indices` is dense int64, and `weights` dense float64. They
        have one entry for each row of `dy`, or several such runs of entries.
        """
        raise NotImplementedError

    def emit_suppression(
        self, indices: Region, boxes: Region, order: Region, threshold: float
    ) -> None:
        """Greedy non-maximum suppression of float64 boxes that are sorted by score.

        All three are dense [list, box, field]. Each list of `indices` starts with the entries of
        `order` for the boxes that are kept, and its other entries stay as they are.
        """
        raise NotImplementedError


def _copy(builder: Primitives, source: Region, target: Region) -> None:
    builder.copy(target, source)


def _copy_back(builder: Primitives, source: Region, target: Region) -> None:
    builder.copy(source, target)

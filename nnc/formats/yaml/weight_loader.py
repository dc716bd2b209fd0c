"""Creates a graph file's parameters and constants.

A value comes from the weights, from a parameter's `init` or from a constant's `data`. The weights
take precedence over `init`, and a tensor in the weights needs no declaration in the file.

Two keys ask for another float dtype than the weights have. `dtype` converts the tensor as it is
loaded. `compute_dtype` leaves it as it is stored, and puts a conversion before the nodes that read
it. A backend can then keep 16-bit weights at 16 bits, and widen them as it multiplies.

A quantised tensor `w` becomes the variables `w.codes`, `w.scale` and perhaps `w.offset`, and a node
that computes `w` from them.
"""

from __future__ import annotations

from collections.abc import Mapping

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import shapes
from nnc.core.creation import exact_array, tensor
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, GraphError, ShapeError, brief, suggestion
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.formats.data.archive import Archive
from nnc.formats.data.casting import checked_cast, upcast_bfloat16
from nnc.formats.yaml.document import Entry, Map
from nnc.formats.yaml.syntax import computed, read_dtype
from nnc.ir.builder import Builder
from nnc.ir.quantized import Quantized
from nnc.ir.symbols import Symbol
from nnc.ir.values import variable_of

_STORED_KEYS = ("shape", "dtype", "compute_dtype", "from", "aliases")
STATE_KEYS = ("shape", "dtype", "update", "from", "data", "init")
INIT_OPTIONS = ("mean", "std", "low", "high")


class WeightLoader:
    """Adds parameters and constants to a graph."""

    def __init__(
        self, graph: Builder, weights: Mapping[str, object], seed: int, compute_dtype: Entry
    ) -> None:
        self.weights = weights
        self._graph = graph
        self._seed = seed
        self._declared: set[tuple[str, object]] = set()
        self._compute_dtype = None if compute_dtype.is_null else _read_float_dtype(compute_dtype)
        self._compute_dtypes: dict[Symbol, DType] = {}

    def declare(self, sections: Map, prefix: str) -> None:
        """Adds the `parameters` and `constants` sections of the file or of a block."""
        for section, evaluate in (("parameters", self._parameter), ("constants", self._constant)):
            for key, entry in sections.get(section).as_map().pairs.values():
                name = prefix + key.name()
                value = evaluate(name, entry.as_map(), prefix)
                with key.locate_errors():
                    # Calls of a block under the same name share its weights (weight tying).
                    if (name, key.mark) in self._declared:
                        rules.require_spec(repr(name), _spec_of(value), self._graph[name].spec)
                    elif isinstance(value, Quantized):
                        self._add_quantized(name, value, is_constant=section == "constants")
                    elif section == "constants":
                        self._graph.constant(name, value, copy=False)
                    else:
                        trainable = entry.as_map().get("trainable", "true").value
                        self._graph.parameter(name, value, copy=False, trainable=trainable)
                self._declared.add((name, key.mark))
                if "aliases" in entry.as_map():
                    aliases = entry.as_map()["aliases"].as_list()
                    variable_of(self._graph[name]).aliases = tuple(each.name() for each in aliases)
                self._choose_compute_dtype(self._graph[name], entry.as_map().get("compute_dtype"))

    def add_undeclared(self, name: str, mention: Entry) -> Symbol:
        """Adds a tensor that only the weights declare: a float as a parameter, else a constant."""
        value = self._weight(name, mention)
        if isinstance(value, Quantized):
            with mention.locate_errors():
                symbol = self._add_quantized(name, value, is_constant=False)
        else:
            add = self._graph.parameter if value.dtype.is_float else self._graph.constant
            symbol = add(name, value, copy=False)
        self._choose_compute_dtype(symbol, None)
        return symbol

    def as_operand(self, symbol: Symbol) -> Symbol:
        """Returns what nodes read for `symbol`: itself, or its conversion to its compute dtype."""
        dtype = self._compute_dtypes.get(symbol, symbol.dtype)
        if dtype is symbol.dtype:
            return symbol
        convert = cmd.datatype_conversion(dtype)
        return self._graph.reuse((convert, symbol), lambda: self._graph.add(convert, [symbol]))

    def first_state(self, name: str, fields: Map, prefix: str) -> Tensor | None:
        """Returns the contents with which a state starts, or one number for all of its elements."""
        dtype = read_dtype(fields.get("dtype", "float32"))
        given = [key for key in ("from", "data", "init") if key in fields]
        if len(given) > 1:
            raise fields[given[1]].error(f"a state takes {given[0]!r} or {given[1]!r}, not both")
        if "init" in fields:
            init = computed(fields["init"].value)
            is_random = isinstance(init, str) and init not in ("zeros", "ones")
            return self._initial(name, fields, _read_shape(fields["shape"]) if is_random else ())
        fields.check_keys(*STATE_KEYS)
        if "data" in fields:
            with fields["data"].locate_errors():
                return literal(fields["data"].value, dtype)
        if "from" not in fields:
            return None
        if (source := _source(name, fields, prefix)) not in self.weights:
            message = f"the weights do not hold {brief(source)}{suggestion(source, self.weights)}"
            raise fields["from"].error(message, GraphError)
        value = self._weight(source, fields)
        with fields.locate_errors():
            value = _converted(source, value, dtype)
        return value.decoded() if isinstance(value, Quantized) else value

    def _add_quantized(self, name: str, value: Quantized, is_constant: bool) -> Symbol:
        parts = [
            self._graph.constant(f"{name}.{slot}", part, copy=False)
            if is_constant
            else self._graph.parameter(f"{name}.{slot}", part, copy=False, trainable=False)
            for slot, part in value.parts.items()
        ]
        return self._graph.add(value.command, parts, name)

    def _choose_compute_dtype(self, symbol: Symbol, stated: Entry | None) -> None:
        dtype = self._compute_dtype
        if stated and not stated.is_null:
            dtype = _read_float_dtype(stated)
            if not symbol.dtype.is_float:
                message = f"only floats have a compute_dtype, but {symbol.name!r} is {symbol.dtype}"
                raise stated.error(message, DTypeError)
        if dtype and symbol.dtype.is_float:
            self._compute_dtypes[symbol] = dtype

    def _parameter(self, name: str, fields: Map, prefix: str) -> Tensor | Quantized:
        fields.check_keys(*_STORED_KEYS, "trainable", "init", *INIT_OPTIONS)
        source = _source(name, fields, prefix)
        if "init" in fields:
            if source not in self.weights:
                return self._initial(name, fields, _read_shape(fields["shape"]))
            self._initial(name, fields, ())  # An invalid `init` is an error even if it is unused.
        return self._stored(source, fields)

    def _initial(self, name: str, fields: Map, shape: tuple[int, ...]) -> Tensor:
        from nnc.ir.initializers import initialize  # NumPy's generators take 10 ms to load

        dtype = read_dtype(fields.get("dtype", "float32"))
        options = {key: computed(fields[key].value) for key in INIT_OPTIONS if key in fields}
        with fields.locate_errors():
            init = computed(fields["init"].value)
            return initialize(name, shape, init, dtype, self._seed, **options)

    def _constant(self, name: str, fields: Map, prefix: str) -> Tensor | Quantized:
        fields.check_keys(*_STORED_KEYS, "data")
        if "data" not in fields:
            return self._stored(_source(name, fields, prefix), fields)
        fields.check_keys("data", "shape", "dtype", "compute_dtype", "aliases")
        dtype = read_dtype(fields["dtype"]) if "dtype" in fields else None
        shape = _read_shape(fields["shape"]) if "shape" in fields else None
        with fields["data"].locate_errors():
            value = literal(fields["data"].value, dtype)
            return value if shape is None else value.reshape(shape)

    def _stored(self, source: str, fields: Map) -> Tensor | Quantized:
        if source not in self.weights:
            raise fields.error(
                f"the weights do not hold {brief(source)}, and it has no init or data"
                f"{suggestion(source, self.weights)}",
                GraphError,
            )
        value = self._weight(source, fields)
        found = _spec_of(value)
        shape = _read_shape(fields["shape"]) if "shape" in fields else found.shape
        dtype = read_dtype(fields["dtype"]) if "dtype" in fields else found.dtype
        if "init" in fields and shape != found.shape:
            raise fields.error(
                f"{source!r} of the weights must have shape {shapes.format_shape(shape)}, found "
                f"{shapes.format_shape(found.shape)}; to start it from init, "
                "give it a name they lack",
                ShapeError,
            )
        with fields.locate_errors():
            value = _converted(source, value, dtype)
            rules.require_spec(f"{source!r} of the weights", _spec_of(value), Spec(shape, dtype))
        return value

    def _weight(self, name: str, mention: Entry) -> Tensor | Quantized:
        with mention.locate_errors():
            if isinstance(self.weights, Archive):
                return self.weights.stored(name)
            return tensor(self.weights[name])  # the user's own array may change


def literal(data: object, dtype: DType | None) -> Tensor:
    """Converts a constant's `data` to a tensor. Without a `dtype`, one is inferred."""
    try:
        array = exact_array(data)
    except ValueError:
        raise ShapeError(f"the rows of data must be equally long, found {brief(data)}") from None
    return tensor(checked_cast(array, dtype or tensor(data).dtype))


def _spec_of(value: Tensor | Quantized) -> Spec:
    return value.spec if isinstance(value, Quantized) else value.layout.spec


def _converted(source: str, value: Tensor | Quantized, dtype: DType) -> Tensor | Quantized:
    """Converts one float dtype to another. Other dtypes differ only by mistake."""
    found = _spec_of(value)
    if found.dtype is not dtype and found.dtype.is_float and dtype.is_float:
        if isinstance(value, Quantized):
            return value._replace(command=value.command.replace(dtype=dtype.value))
        try:
            return tensor(checked_cast(upcast_bfloat16(value.numpy()), dtype))
        except DTypeError as error:
            raise error.within(f"{source!r} of the weights") from None
    rules.require_spec(f"{source!r} of the weights", found, Spec(found.shape, dtype))
    return value


def _read_float_dtype(entry: Entry) -> DType:
    if not (dtype := read_dtype(entry)).is_float:
        raise entry.error(f"compute_dtype must be a float dtype, found {dtype}", DTypeError)
    return dtype


def _source(name: str, fields: Map, prefix: str) -> str:
    """Returns the name under which the weights hold a variable."""
    return prefix + fields["from"].name() if "from" in fields else name


def _read_shape(entry: Entry) -> tuple[int, ...]:
    with entry.locate_errors():
        return shapes.concrete(shapes.as_shape(entry.value))

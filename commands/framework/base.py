"""The base classes of commands. A forward is declared as a class, and its backward is derived.

A declaration has parameters (annotated fields), slots (named operands) and a shape rule, `infer`.
`resolve` checks operands against the rule and returns a `Call`, which a backend can lower. A
backward needs no rule of its own: it reconstructs the forward's inputs and checks those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from nnc.commands.framework import rules, slots
from nnc.commands.framework.fields import Declaration
from nnc.commands.framework.operation import Operation, Sizes, Wanted
from nnc.commands.framework.operation import Specs as Specs
from nnc.commands.framework.slots import Slot
from nnc.core import dims, shapes
from nnc.core.deferred import deferred
from nnc.core.dtypes import FLOATS, DType
from nnc.core.errors import Error, OperandError, ParameterError, ShapeError
from nnc.core.shapes import Spec

if TYPE_CHECKING:
    from nnc.core.operands import Operand, R

# Running in place is only an optimisation, so it is skipped for a call that has more pairs of an
# input and an output than this to test.
_MOST_PAIRS = 2048


class Call(NamedTuple):
    """A command with checked operands. Each tuple has one entry for each position."""

    command: Command
    input_slots: tuple[Slot, ...]
    output_slots: tuple[Slot, ...]
    inputs: tuple[Spec | None, ...]
    """None where the slot is empty, or holds something that the command ignores."""
    outputs: tuple[Spec | None, ...]

    def may_share(self, output: int, source: int) -> bool:
        """Returns True if an output may be exactly the same view as an input."""
        return self.command.forward.may_share(self, output, source)

    def in_place_inputs(self) -> list[list[int]]:
        """Lists, for each output, the positions of the inputs that it may overwrite."""
        every = range(len(self.inputs))
        single = [position for position in every if not self.input_slots[position].variadic]
        # `in_place` pairs two variadic slots by position, so only that pair needs testing.
        declared = type(self.command.forward).may_share is Forward.may_share
        if not declared and len(every) * len(self.outputs) > _MOST_PAIRS:
            return [[] for _ in self.outputs]
        found = []
        for output, slot in enumerate(self.output_slots):
            asked = {*single, *every[output : output + 1]} if declared and slot.variadic else every
            found.append([source for source in asked if self.may_share(output, source)])
        return found

    def arguments(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
        """Returns an implementation's keyword arguments: the inputs it reads, and all outputs."""
        given = slots.by_name(self.input_slots, inputs)
        read = {slot.name: given[slot.name] for slot in self.command.reads if slot.name in given}
        return read | slots.by_name(self.output_slots, outputs)

    @property
    def flops(self) -> int:
        """The number of floating-point operations. All sizes must be known."""
        forward, known = self.command.forward, self._known()
        if not self.command.is_backward:
            return forward.count_flops(known)
        # Where the backward does not read a value, its gradient has the same shape.
        values = {name: spec or known.get(f"d{name}") for name, spec in known.items()}
        return forward.count_flops(values) * forward.count_backward_passes(known)

    @property
    def moved_bytes(self) -> int:
        """The bytes that must be read or written at least once. All sizes must be known."""
        return self.command.forward.count_bytes(self._known())

    def _known(self) -> dict[str, Any]:
        return slots.by_name(self.input_slots + self.output_slots, self.inputs + self.outputs)


class Command(Operation):
    """An operation with its parameters, in one direction. Equal commands are the same object."""

    is_view: ClassVar[Literal[False]] = False
    # `cmd_exec` installs itself here, so that commands need not import the layers above them.
    executor: ClassVar[Callable[..., Any]]

    @property
    def forward(self) -> Forward:
        """The command itself, or for a backward the command that it differentiates."""
        raise NotImplementedError

    @property
    def backward(self) -> Command:
        """The command that computes this one's gradients."""
        raise ParameterError(f"{self.title} has no backward")

    @property
    def params(self) -> Mapping[str, Any]:
        """Every parameter by name."""
        return self.forward.params

    @property
    def title(self) -> str:
        return self.forward.name + (" backward" if self.is_backward else "")

    @property
    def reads(self) -> tuple[Slot, ...]:
        """The input slots whose values an implementation may use."""
        raise NotImplementedError

    @functools.cached_property
    def size_names(self) -> frozenset[str]:
        return dims.names(tuple(self.params.values()))

    @functools.cached_property
    def names_sizes(self) -> bool:
        """True if a parameter uses a named dimension, which some may do in a graph."""
        return dims.mentioned(tuple(self.params.values()))

    def sized(self, sizes: Sizes) -> Command:
        """Returns this command with its named dimensions replaced by `sizes`."""
        if not self.names_sizes:
            return self
        forward = type(self.forward)(*dims.substitute(tuple(self.params.values()), sizes))
        return forward.backward if self.is_backward else forward

    def resolve(self, inputs: Specs, outputs: Wanted | None = None) -> Call:
        """Checks the operands and infers the outputs. By default those are the required ones."""
        token = dims.in_shape_rule.set(True)
        try:
            return self._resolve(inputs, outputs)
        except Error as error:
            raise error.within(self.title) from None
        finally:
            dims.in_shape_rule.reset(token)

    def infer_node(
        self, inputs: Specs, outputs: Wanted | None, sizes: Sizes
    ) -> tuple[Specs, Specs]:
        self.sized(sizes)  # refuses a name that no input has
        call = self.resolve(inputs, outputs)
        return call.inputs, call.outputs

    def in_mode(self, training: bool) -> Command:
        """Returns this command with `training=None` replaced by the given mode."""
        return self.forward.in_mode(training).backward

    def _resolve(self, inputs: Specs, outputs: Wanted | None) -> Call:
        raise NotImplementedError

    @deferred("dispatch.call")
    def __call__(self, *inputs: Any, **options: Any) -> Any: ...


class Forward(Command, metaclass=Declaration):
    """The base of declarations. Annotated fields are the command's parameters."""

    inputs: ClassVar[str] = "x"
    """The input slots. "?" marks an optional one and "..." a variadic one."""
    outputs: ClassVar[str] = "y"
    accepted_dtypes: ClassVar[Sequence[DType]] = FLOATS
    """The dtypes that the forward's data may have. `infer` refuses the others."""
    backward_reads: ClassVar[str | None] = None
    """The slots and gradients that the backward reads, or None if there is no backward."""
    no_gradient: ClassVar[str] = ""
    """Slots, such as indices, that carry no gradient."""
    auxiliary: ClassVar[str] = ""
    """Inputs, such as masks and labels, whose gradients are computed only on request."""
    in_place: ClassVar[str] = ""
    """Outputs that may be the same view as an input, in either direction: "y=x, dx=dy"."""
    broadcasts: ClassVar[bool] = False
    """True if the inputs broadcast, so that even an optional one can set the output's shape."""

    flops_per_element: ClassVar[int] = 1
    """Operations for each element of the largest operand. A function such as exp counts as one."""

    checks_values: ClassVar[bool] = False
    """True if a run checks its inputs' values, and so must happen even for empty outputs."""
    fans_out: ClassVar[bool] = False
    """True if the caller chooses the number of outputs, which all have the same spec.

    The backward cannot know that number, so its list of gradients ends at an empty slot.
    """

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def check_parameters(self) -> None:
        """Refuses parameters that are valid one by one but not together."""

    if TYPE_CHECKING:
        infer: ClassVar[Callable[..., Spec | Specs]]
        """Checks the inputs, passed by slot name, and returns a spec for each output.

        None stands for an output that can have any shape and dtype.
        """

        # Nearly every forward has one required output. The others declare this again.
        def __call__(self, *inputs: Operand[R] | None, **options: Any) -> R: ...

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        """Deduces the spec of an input that the backward was not given, or returns None."""
        return None

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        """Checks outputs that `infer` left open. `known` has every slot's spec by name."""

    def ignored_by_backward(self) -> tuple[str, ...]:
        """Names the slots in `backward_reads` that are not needed with these parameters."""
        return ()

    def may_share(self, call: Call, output: int, source: int) -> bool:
        """Returns True if `in_place` allows this pair of positions, in either direction."""
        written, read = call.output_slots[output], call.input_slots[source]
        paired = output == source or not (written.variadic and read.variadic)
        return paired and f"{written.name}={read.name}" in self.in_place.split(", ")

    def count_flops(self, known: Mapping[str, Any]) -> int:
        """Counts the forward's operations, a multiply-add as two. `known` has each slot's spec."""
        return self.flops_per_element * max((spec.size for spec in _specs(known)), default=0)

    def count_backward_passes(self, known: Mapping[str, Any]) -> int:
        """Returns the backward's operations as a multiple of the forward's."""
        return 2

    def count_bytes(self, known: Mapping[str, Any]) -> int:
        """Counts the bytes that a call reads and writes, in either direction."""
        return sum(spec.size * spec.dtype.itemsize for spec in _specs(known))

    @property
    def forward(self) -> Self:
        return self

    @functools.cached_property
    def backward(self) -> Command:
        return super().backward if self.backward_reads is None else Backward(self)

    @property
    def params(self) -> Mapping[str, Any]:
        return MappingProxyType({name: getattr(self, name) for name in type(self).parameters})

    @property
    def explicit_params(self) -> dict[str, Any]:
        """The parameters that differ from their defaults."""
        declared = type(self).parameters
        return {k: v for k, v in self.params.items() if repr(v) != repr(declared[k].default)}

    @property
    def reads(self) -> tuple[Slot, ...]:
        return slots.parse(self.inputs)

    @property
    def writes(self) -> tuple[Slot, ...]:
        """The slots of the outputs."""
        return slots.parse(self.outputs)

    @property
    def variadic_count(self) -> int | None:
        """The number of operands in the variadic input slot, if the parameters fix it."""
        return None

    @property
    def untrained(self) -> str:
        """The auxiliary inputs through which training reaches only the parameters in `wrt`."""
        return self.auxiliary

    def input_slots(self, operand_count: int) -> tuple[Slot, ...]:
        """Returns one slot for each position. A variadic slot repeats to fill `operand_count`."""
        if self.variadic_count is not None:
            operand_count = len(self.reads) - 1 + self.variadic_count
        return slots.expand(self.reads, operand_count)

    @property
    def is_pure(self) -> bool:
        """Another package's command may do more than compute, so it never counts as pure."""
        return is_built_in(type(self)) and not self.is_random

    def in_mode(self, training: bool) -> Forward:
        undecided = self.params.get("training", False) is None
        return self.replace(training=training) if undecided else self

    def replace(self, **changes: Any) -> Self:
        """Returns this command with some parameters changed."""
        return type(self)(**{**self.params, **changes})

    def output_specs(self, input_slots: Sequence[Slot], inputs: Specs) -> list[Spec | None]:
        found = self.infer(**slots.by_name(input_slots, inputs))
        return [found] if isinstance(found, Spec) else list(found)

    def _resolve(self, inputs: Specs, outputs: Wanted | None) -> Call:
        input_slots = self.input_slots(len(inputs))
        given = slots.padded(inputs, input_slots, "inputs")
        rules.require_present(input_slots, given)
        inferred = self.output_specs(input_slots, given)
        if self.fans_out and outputs:
            inferred *= len(outputs)
        output_slots = slots.expand(self.writes, len(inferred or outputs or ()))
        if outputs is None:
            outputs = [None if slot.optional else True for slot in output_slots]
        wanted = slots.padded(outputs, output_slots, "outputs")
        rules.require_present(output_slots, wanted)
        expected = slots.padded(inferred, output_slots, "outputs")
        found = tuple(map(_resolve_spec, output_slots, wanted, expected))
        self.check_outputs(slots.by_name(input_slots + output_slots, (*given, *found)))
        return Call(self, input_slots, output_slots, tuple(given), found)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"commands are immutable: use replace({name}=...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.params.values())

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.explicit_params.items())})"


class ShapeKeeping(Forward):
    """A command whose `y` has the spec of `x`, so that the backward can take it from `dy`."""

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        dy: Spec = known["dy"]
        return dy


class Backward(Command):
    """Takes [output gradients..., inputs..., outputs...] and writes [input gradients...]."""

    is_backward = True

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self.name = forward.name  # type: ignore[misc]

    @property
    def forward(self) -> Forward:
        return self._forward

    @property
    def is_pure(self) -> bool:
        return self._forward.is_pure

    @property
    def reads(self) -> tuple[Slot, ...]:
        return slots.parse(self._forward.backward_reads or "")

    def _resolve(self, inputs: Specs, outputs: Wanted | None) -> Call:
        forward = self._forward
        count = len(inputs if outputs is None else outputs)
        if outputs is None and not any(slot.variadic for slot in forward.writes):
            # Without outputs, only the last given input shows where a variadic slot ends.
            given_count = max((i + 1 for i, spec in enumerate(inputs) if spec), default=0)
            count = given_count - len(forward.writes)
        sources = forward.input_slots(count)
        results = slots.expand(forward.writes, count)
        if forward.fans_out:
            results = slots.expand(forward.writes, [*inputs, None].index(None))
        input_slots = (*map(_gradient, results), *sources, *results)
        output_slots = tuple(map(_gradient, sources))
        given = slots.padded(inputs, input_slots, "inputs")

        reads = {s.name: s for s in self.reads if s.name not in forward.ignored_by_backward()}
        rules.require_present([reads.get(s.name, Slot(s.name, True)) for s in input_slots], given)
        used = [
            spec if s.name in reads else None for s, spec in zip(input_slots, given, strict=True)
        ]
        known = slots.by_name(input_slots, used)

        fixed = {slot.name for slot in slots.parse(forward.no_gradient)}
        auxiliary = {slot.name for slot in slots.parse(forward.auxiliary)}
        # Integer labels and bool masks have no gradient. If no operand at all is a float, the dtype
        # check below gives the better message.
        if any(spec and spec.dtype.is_float for spec in used):
            operands = zip(input_slots, used, strict=True)
            fixed |= auxiliary & {s.name for s, x in operands if x and not x.dtype.is_float}
        if outputs is None:
            unasked = fixed | auxiliary
            outputs = [None if slot.optional or slot.name in unasked else True for slot in sources]
        wanted = slots.padded(outputs, output_slots, "outputs")

        # Rebuild the forward's inputs, so that its rule can check the backward's operands too.
        originals: list[Spec | None] = []
        for index, (slot, gradient) in enumerate(zip(sources, wanted, strict=True)):
            if gradient is not None and slot.name in fixed:
                raise OperandError(f"{slot.name} has no gradient: leave that output empty")
            spec = used[len(results) + index]
            if spec is None and isinstance(gradient, Spec):
                spec = gradient
            if spec is None and gradient:
                peers = _select_variadic(known, index) if slot.variadic else known
                spec = forward.implied_input(slot.name, peers) or given[len(results) + index]
            originals.append(spec)
        found = tuple(map(_resolve_spec, output_slots, wanted, originals))
        known |= slots.by_name(output_slots, found)
        for index, slot in enumerate(sources):
            if any(found) and not (originals[index] or slot.optional or slot.variadic):
                originals[index] = forward.implied_input(slot.name, known)

        for slot, spec in zip(output_slots, found, strict=True):
            if spec is not None:
                rules.common_dtype(**{slot.name: spec})
        if any(found):
            # An input that is neither read nor differentiated constrains nothing.
            absent = [slot.optional and not forward.broadcasts for slot in sources]
            placeholders = [
                spec or (None if absent[index] else given[min(index, len(results) - 1)])
                for index, spec in enumerate(originals)
            ]
            inferred = forward.output_specs(sources, placeholders)
            for index, expected in enumerate(inferred * (len(results) if forward.fans_out else 1)):
                for position in (index, len(results) + len(sources) + index):
                    _resolve_spec(input_slots[position], used[position], expected)
            if inferred == [None]:
                forward.check_outputs(slots.by_name(sources + results, (*placeholders, used[0])))
        return Call(self, input_slots, output_slots, tuple(used), found)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._forward, "backward")

    def __repr__(self) -> str:
        return f"{self._forward!r}.backward"


def is_built_in(declaration: object) -> bool:
    return isinstance(declaration, type) and declaration.__module__.startswith("nnc.commands.")


def _specs(known: Mapping[str, Any]) -> list[Spec]:
    entries = (entry if isinstance(entry, list) else [entry] for entry in known.values())
    return [spec for entry in entries for spec in entry if spec]


def _gradient(slot: Slot) -> Slot:
    return Slot(f"d{slot.name}", True, slot.variadic)


def _select_variadic(known: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Returns `known` with each variadic slot's list replaced by its entry at `index`."""
    return {name: spec[index] if isinstance(spec, list) else spec for name, spec in known.items()}


def _resolve_spec(slot: Slot, wanted: Spec | bool | None, inferred: Spec | None) -> Spec | None:
    """Returns an operand's spec. One that the caller gave must match the inferred one."""
    if isinstance(wanted, Spec):
        if inferred is not None:
            rules.require_spec(slot.name, wanted, inferred)
        return wanted
    if wanted is None:
        return None
    if inferred is None:
        raise ShapeError(f"the shape of {slot.name} cannot be inferred: give that output")
    shapes.checked(inferred.shape)
    return inferred

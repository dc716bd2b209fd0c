"""The tensors of one session's states: their first values, their growth and their checks."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from nnc.commands.communication import data_transfer
from nnc.compiler.executable import Executable
from nnc.compiler.state import StateSlot
from nnc.core.creation import zeros
from nnc.core.dims import Dim
from nnc.core.errors import Error, OutOfMemoryError, ShapeError
from nnc.core.layout import Layout
from nnc.core.shapes import format_shape
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.ir.values import Value


def initial_sizes(slots: Sequence[StateSlot]) -> dict[str, int]:
    """The sizes that the first contents of states give to named dimensions."""
    sizes: dict[str, int] = {}
    for value, initial, _ in (slot.state for slot in slots):
        if initial is not None and initial.ndim:
            pairs = zip(value.shape, initial.shape, strict=True)
            sizes |= {str(name): size for name, size in pairs if isinstance(name, Dim)}
    return sizes


def resized(slot: StateSlot, sizes: Mapping[str, int]) -> StateSlot:
    """Returns `slot`, with zeros in place of first contents that do not have these sizes."""
    if all(sizes.get(name, size) == size for name, size in initial_sizes([slot]).items()):
        return slot
    return slot._replace(state=slot.state._replace(initial=None))


def initial_tensors(
    slots: Sequence[StateSlot], known: Mapping[str, int], device: str
) -> dict[Value, Tensor]:
    """Makes the states of a new session. `known` has the sizes that its first inputs give."""
    sizes = {**initial_sizes(slots), **known}
    tensors = {}
    for slot in slots:
        value, initial, _ = slot.state
        shape = tuple(n if isinstance(n, int) else sizes.get(str(n), 0) for n in value.shape)
        source = zeros((), value.dtype) if initial is None else initial
        if source.ndim and any(n not in (1, m) for n, m in zip(source.shape, shape, strict=True)):
            raise ShapeError(
                f"state {value.name!r} must start with shape {format_shape(shape)}, "
                f"but its value has shape {format_shape(source.shape)}"
            )
        tensors[value] = target = Tensor.allocate(slot.layout(shape), device)
        if target.size:
            source = source.to(device)
            spread = Tensor(source.storage, source.layout.broadcast_to(shape), 0, False)
            cmd_exec(data_transfer(), [spread], [target])
    return tensors


def copied(state: Tensor, capacity: int = 0) -> Tensor:
    """Copies a state with its layout, into memory that has room for `capacity` bytes."""
    storage = Storage.allocate(max(state.nbytes, capacity), state.device)
    cmd_exec(data_transfer(), [state], [copy := Tensor(storage, state.layout, 0, True)])
    return copy


def with_room(state: Tensor, needed: int) -> Tensor:
    """Returns `state`, or a copy if its memory holds fewer than `needed` bytes.

    Doubling the capacity keeps the cost of copying constant for each appended element.
    """
    if needed <= state.storage.nbytes:
        return state
    try:
        return copied(state, 2 * needed)
    except OutOfMemoryError:
        return copied(state, needed)


def make_room(
    tensors: dict[Value, Tensor],
    growing: Container[Value],
    aliases: Mapping[Value, Value],
    executable: Executable,
) -> dict[Value, Tensor]:
    """Moves the states in `tensors` that are too small for the executable's appends.

    Returns the tensor that each append will give, in the order of `aliases`.
    """
    grown = {}
    for (update, state), layout in zip(aliases.items(), executable.aliases, strict=True):
        if state in growing:
            try:
                tensors[state] = with_room(tensors[state], layout.nbytes)
            except Error as error:
                raise error.within(f"state {state.name!r}") from None
            grown[update] = Tensor(tensors[state].storage, layout, 0, True)
    return grown


def next_layout(slot: StateSlot, executable: Executable) -> Layout | None:
    """The layout that a run of `executable` gives to a state, if it has an update."""
    if slot.alias is not None:
        return executable.aliases[slot.alias]
    return None if slot.output is None else executable.outputs[slot.output]


def check_updates(
    slots: Iterable[StateSlot],
    executable: Executable,
    layouts: Mapping[Value, Layout],
    fixed: Mapping[str, int],
) -> None:
    """Refuses a run after which no other could follow. `fixed` has the sizes that inputs name."""
    sizes: dict[object, tuple[int, str]] = {n: (size, "the inputs") for n, size in fixed.items()}
    checked = set()
    for slot in slots:
        value = slot.state.value
        shape = (next_layout(slot, executable) or layouts[value]).shape
        if (value.shape, shape) in checked:
            continue
        checked.add((value.shape, shape))
        for declared, size in zip(value.shape, shape, strict=True):
            wanted, reason = declared, ""
            if isinstance(declared, Dim):
                wanted, source = sizes.setdefault(str(declared), (size, f"state {value.name!r}"))
                reason = f", and dimension {declared!r} is {wanted} in {source}"
            if size != wanted:
                raise ShapeError(
                    f"state {value.name!r} is {value.spec}, but this run would give it "
                    f"shape {format_shape(shape)}{reason}"
                )

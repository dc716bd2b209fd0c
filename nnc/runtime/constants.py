"""The constant buffers of a plan's executables: weights, folded values and packed weights.

All plans of a graph share these, through a table in its parameter store. The table's references are
weak, so an entry is freed with the last executable that uses it. Entries are keyed by content: a
variable together with the version that wrote it, or an operation together with its operands' keys.
A write therefore invalidates nothing. Its variables get new keys, and the old entries die.

No lock is needed. At worst two threads derive the same tensor, and one copy is dropped.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnc.backends.base import find_backend
from nnc.compiler.executable import Constant
from nnc.compiler.passes.dead_code import live_nodes
from nnc.core.collector import collector_paused
from nnc.core.devices import memory_release
from nnc.core.errors import Error
from nnc.core.slabs import Slab, trim_heap
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor
from nnc.ir.interpreter import dense_layout, evaluate
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Value
from nnc.ir.variables import Contents
from nnc.runtime.packs import PackedWeight, Piece, pack
from nnc.runtime.store import ParameterStore

# The constants that derive from one value, by what tells them apart.
Forms: TypeAlias = dict[Hashable, Constant]
# Trimming the heap takes a few milliseconds, so it waits until this much has been freed.
_TRIM_BYTES = 16 << 20


class _Expression:
    """Stands for a folded value in keys, which would otherwise nest as deep as the graph."""


class _Revision(NamedTuple):
    """Stands for a variable in keys."""

    contents: Contents
    written: object


# The key of each value's content.
Keys: TypeAlias = Mapping[Value, _Expression | _Revision]


class ConstantPool:
    """Derives one plan's constants from variables on demand, and again after those have changed."""

    def __init__(
        self,
        folded: Sequence[Node],
        values: Iterable[Value],
        store: ParameterStore,
        device: str,
        backend: str | None,
    ) -> None:
        self._folded = folded
        self._variables = {value: value.variable for value in values if value.variable}
        self._shared = store.derived
        self._device, self._backend = device, backend
        self._place = device, find_backend(backend, device)
        self._latest: tuple[int, Keys] = -1, {}
        memory_release.add(self._drop_unused_packs)

    def keys(self, version: int) -> Keys:
        """The keys at a version of the store. They are a new object whenever any have changed."""
        known, keys = self._latest
        if known == version:
            return keys
        if known < 0 or any(variable.written > known for variable in self._variables.values()):
            keys = self._new_keys(version)
        self._latest = version, keys
        return keys

    @collector_paused()
    def fetch(self, keys: Keys, constants: Sequence[Constant]) -> list[Tensor]:
        """Returns the tensors of `constants`, and makes those that no plan has made yet."""
        uses: defaultdict[Value, Forms] = defaultdict(dict)
        for constant in constants:
            uses[constant.symbol][self._form(constant)] = constant
        found = {value: self._look_up(keys[value], forms) for value, forms in uses.items()}
        missing = {
            value: {form: use for form, use in forms.items() if form not in found[value]}
            for value, forms in uses.items()
        }
        packs = [use.pack for forms in missing.values() for use in forms.values() if use.pack]
        slab = Slab(sum(each.layout.nbytes for each in packs), self._device)

        def derive(value: Value, source: Tensor) -> None:
            for form, (_, offset, how) in missing.get(value, {}).items():
                # An alias dies with the plans, where the variable's own tensor would not.
                made = pack(source, offset, how, slab) if how else source.read_only()
                found[value][form] = self._shared.setdefault((keys[value], form), made)

        # Folding comes first, or it would have to rebuild the originals that are dropped below.
        folded = [value for value in uses if missing[value] and not value.variable]
        only_packed = {v for v in folded if all(use.pack for use in missing[v].values())}
        for value, tensor in self._evaluate(folded, only_packed):
            derive(value, tensor)
        freed = 0
        for value, forms in uses.items():
            if isinstance(key := keys[value], _Revision):
                if missing[value]:
                    derive(value, key.contents.tensor.to(self._device))
                freed += self._drop_original(value, key.contents, forms, found[value])
            if freed >= _TRIM_BYTES:
                trim_heap()
                freed = 0
        return [found[constant.symbol][self._form(constant)] for constant in constants]

    def _look_up(self, key: _Expression | _Revision, forms: Forms) -> dict[Hashable, Tensor]:
        """Finds the tensors that other plans hold, or that a variable has kept from one."""
        kept = key.contents.kept if isinstance(key, _Revision) else None
        found = {}
        for form in forms:
            if isinstance(kept, PackedWeight) and (piece := kept.pieces.get(form)):
                found[form] = self._shared.setdefault((key, form), piece.tensor.read_only())
            elif (tensor := self._shared.get((key, form))) is not None:
                found[form] = tensor
        return found

    def _drop_original(
        self, value: Value, contents: Contents, forms: Forms, tensors: Mapping[Hashable, Tensor]
    ) -> int:
        """Has a variable keep packs in place of its tensor, if it can. Returns the bytes saved."""
        if contents.is_pinned:
            return 0
        pieces = {
            form: Piece(offset, how, tensors[form])
            for form, (_, offset, how) in forms.items()
            if how and self._device == "cpu"
        }
        was_plain, layout = isinstance(contents.kept, Tensor), dense_layout(value)
        if whole := PackedWeight.among(layout, pieces):
            contents.kept = whole
            return layout.nbytes if was_plain else 0
        contents.drop_unused_packs()
        return 0

    def _form(self, constant: Constant) -> Hashable:
        """Tells the tensors that derive from one value apart. Panels differ by instruction set."""
        if constant.symbol.variable and not constant.pack:
            return self._device
        return self._place, constant.offset, constant.pack and constant.pack.key

    def _new_keys(self, version: int) -> Keys:
        keys: dict[Value, _Expression | _Revision] = {}
        for value, variable in self._variables.items():
            # A variable that is being written has no settled content, so nothing of it is shared.
            contents, written = variable.contents, variable.written
            keys[value] = _Revision(contents, written if written <= version else object())
        for operation, inputs, outputs in self._folded:
            name = operation.text if operation.is_view else operation
            call = name, tuple([value and keys[value] for value in inputs]), specs_of(outputs)
            for position, result in enumerate(outputs):
                if result:
                    keys[result] = self._shared.setdefault((call, position), _Expression())
        return keys

    def _drop_unused_packs(self) -> None:
        for variable in self._variables.values():
            variable.contents.drop_unused_packs()

    def _evaluate(
        self, wanted: list[Value], temporary: set[Value]
    ) -> Iterator[tuple[Value, Tensor]]:
        """Yields each value as soon as it exists, so that few are in memory at a time.

        The caller is done with a `temporary` value before it asks for the next. Those values
        therefore share one allocation, which avoids the cost of touching fresh pages.
        """
        nodes = live_nodes(self._folded, wanted)
        readers = Counter(value for node in nodes for value in node.inputs)
        firsts = (node.outputs[0] for node in nodes if not node.operation.is_view)
        sharing = {v: dense_layout(v) for v in firsts if v and v in temporary and not readers[v]}
        largest = max((layout.nbytes for layout in sharing.values()), default=0)
        shared = Storage.allocate(largest, self._device)
        tensors: dict[Value, Tensor] = {}

        def allocate(value: Value) -> Tensor:
            if value in sharing:
                return Tensor(shared, sharing[value], 0, True)
            return Tensor.allocate(dense_layout(value), self._device)

        def read(value: Value) -> Tensor:
            if value.variable:
                return value.variable.tensor.to(self._device)
            readers[value] -= 1
            return tensors[value] if readers[value] else tensors.pop(value)

        for node in nodes:
            try:
                inputs = [value and read(value) for value in node.inputs]
                results = evaluate(node, inputs, allocate, self._backend)
            except Error as error:
                raise error.within(node.title) from None
            for value, tensor in zip(node.outputs, results, strict=True):
                if value and tensor is not None:
                    yield value, tensor
                    if readers[value]:
                        tensors[value] = tensor

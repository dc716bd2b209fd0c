"""Makes packs, and rebuilds a weight from those that hold all its elements."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from nnc.backends.base import find_backend
from nnc.backends.builder import Pack, Subprogram
from nnc.backends.program import Program
from nnc.core.layout import Layout
from nnc.core.slabs import Slab
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor


class Piece(NamedTuple):
    """A pack of the view that starts `offset` bytes into a row-major weight."""

    offset: int
    pack: Pack
    tensor: Tensor

    def overlaps(self, other: Piece) -> bool:
        mine, theirs = self.pack.view, other.pack.view
        distance = other.offset + theirs.offset - self.offset - mine.offset
        return mine.layout.overlaps(theirs.layout, distance)


def pack(source: Tensor, offset: int, how: Pack, slab: Slab) -> Tensor:
    target = slab.allocate(how.layout)
    _run(how.plan(), source, offset, target)
    return target


class PackedWeight:
    """Packs on the CPU that hold each element of a weight exactly once."""

    def __init__(self, layout: Layout, pieces: Mapping[Hashable, Piece]) -> None:
        self._layout = layout
        # Holding aliases lets the given tensors die with the plans that read them.
        self.pieces = {k: p._replace(tensor=p.tensor.read_only()) for k, p in pieces.items()}
        self._used = [weakref.ref(piece.tensor) for piece in pieces.values()]

    @staticmethod
    def among(layout: Layout, pieces: Mapping[Hashable, Piece]) -> PackedWeight | None:
        """Chooses from `pieces` some that cover the weight. Slices of it may be packed apart."""
        chosen: dict[Hashable, Piece] = {}
        missing = layout.size
        for key, piece in sorted(pieces.items(), key=lambda item: -item[1].pack.view.size):
            view = piece.pack.view
            if (
                piece.pack.plan_inverse
                and view.size <= missing
                and not view.layout.overlaps_itself()
                and not any(map(piece.overlaps, chosen.values()))
            ):
                chosen[key] = piece
                missing -= view.size
        return PackedWeight(layout, chosen) if chosen and not missing else None

    @property
    def is_used(self) -> bool:
        return all(reference() is not None for reference in self._used)

    def unpack(self) -> Tensor:
        plain = Slab(self._layout.nbytes).allocate(self._layout)
        for offset, how, tensor in self.pieces.values():
            assert how.plan_inverse
            _run(how.plan_inverse(), plain, offset, tensor)
        return plain


def _run(subprogram: Subprogram, plain: Tensor, offset: int, packed: Tensor) -> None:
    scratch = Storage.allocate(subprogram.scratch_bytes, plain.device)
    addresses = [scratch.address, plain.address + offset, packed.address]
    queue = find_backend(None, plain.device).queue(plain.device)
    Program.of("packing", subprogram).run(addresses, queue)

"""Decides which variables a float initialiser stands for, and which of them training may change.

Exporters store equal tensors once. That is harmless for inference, but in training two biases
would move as one, and a batch norm's running variance would overwrite its scale. So each tensor
of the original network gets a variable of its own again. ONNX does not say what was learned
either. What the exporter recorded decides that, and otherwise the roles and names do.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from nnc.core.dtypes import Array
from nnc.formats.onnx.nodes import Step
from nnc.formats.onnx.roles import NORMS, Role, Roles, Use, Value
from nnc.formats.onnx.torch_notes import LITERAL, Owner, TorchNotes

_HIDING = -6e4  # just above the lowest float16
_BUFFER_NAME = re.compile(
    r"(?<![a-z])(?<!log_)(eps|epsilon|freqs?|mask|mean|std|var|variance|cached?)[^a-z]*$"
)
# Converters name the literals of a network's code after their node, their place or their value.
_LITERAL_NAME = re.compile(
    r"const|scalar|^/|^onnx::|^(val_)?\d+$|/[xy][^a-z]*$|(?<![a-z])(zero|half|one|two|three|sqrt)"
)
_SLOTS = {"BatchNormalization": {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}}


class Holder(NamedTuple):
    """A variable that starts with an initialiser's value."""

    name: str
    is_trainable: bool
    is_constant: bool


class _Group(NamedTuple):
    """The uses that read one variable, with their roles."""

    owner: Owner | None
    uses: list[Use]
    roles: list[Role]


class Initialisers:
    def __init__(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
        graph = model.graph
        self._roles = Roles(nodes, {tensor.name: tensor for tensor in graph.initializer})
        self._notes = TorchNotes(model)
        self._taken = {value.name for value in (*graph.input, *graph.initializer, *graph.output)}
        self._taken.update(name for node in nodes for name in (*node.input, *node.output))
        self._renamed: list[tuple[Use, str]] = []
        self._promoted: set[str] = set()

    def untie(self, tensor: onnx.TensorProto, read: Callable[[], Array]) -> list[Holder]:
        """The variables for an initialiser, its own first."""
        value, holders = Value(tensor, read), []
        for alias, uses in self._aliases(tensor.name, value).items():
            if alias != tensor.name:
                self._promoted.add(alias)
            for index, group in enumerate(self._groups(alias, uses, value)):
                name = self._new_name(group) if index else alias
                self._renamed += [(use, name) for use in group.uses]
                # What is split off keeps the initialiser's mark only if that rules out training.
                is_buffer = self._notes.is_marked_learned(alias) is False and not group.owner
                is_trainable = not is_buffer and self._is_trainable(name, group, value)
                is_constant = not is_trainable and self._is_literal(tensor.name, value)
                holders.append(Holder(name, is_trainable, is_constant))
        return holders

    def rewire(self, steps: Iterable[Step]) -> list[Step]:
        """Have the nodes read the new variables, and drop the Identity nodes that those replace."""
        for (node, position), name in self._renamed:
            node.input[position] = name
        return [
            step
            for step in steps
            if step.node.op_type != "Identity" or self._promoted.isdisjoint(step.node.output)
        ]

    def _aliases(self, root: str, value: Value) -> dict[str, list[Use]]:
        """The uses of an initialiser, by the names of the network's tensors that it stands for.

        The TorchScript exporter puts an Identity node in place of each duplicate.
        """
        found = dict(self._behind_identities(root))
        if len(found) == 1:
            return {root: [use for uses in found.values() for use in uses]}
        aliases: dict[str, list[Use]] = {root: []}
        modules: dict[str, str] = {}
        for name, uses in found.items():
            alias = name
            if not aliases[root] or self._is_shared(found.get(root, ()), uses, value):
                alias = root
            if (module := self._notes.module(name, uses)) is not None:
                alias = modules.setdefault(module, alias)
            aliases.setdefault(alias, []).extend(uses)
        return aliases

    def _behind_identities(self, root: str) -> Iterator[tuple[str, list[Use]]]:
        names = [root]
        for name in names:
            direct = []
            for use in self._roles.uses[name]:
                node = use.node
                if node.op_type == "Identity" and len(node.input) == len(node.output) == 1:
                    names += [output for output in node.output if output not in ("", root)]
                else:
                    direct.append(use)
            if direct:
                yield name, direct

    def _is_shared(self, original: Sequence[Use], uses: Sequence[Use], value: Value) -> bool:
        """Whether an Identity node leads to the same tensor, and not to an equal one.

        Varied values are equal only in copies of a layer, such as those of a TransformerEncoder.
        So an embedding and an output layer that agree are tied. An initialiser that nothing reads
        directly is a variable of TensorFlow's, which has such a node for each read.
        """
        looked_up = [any(u.node.op_type == "Gather" for u in each) for each in (original, uses)]
        return (not original or looked_up[0] != looked_up[1]) and not value.is_uniform

    def _groups(self, name: str, uses: Sequence[Use], value: Value) -> list[_Group]:
        """The first keeps the name."""
        owners = [self._notes.owner(use) for use in uses]
        named = (owner for owner in owners if owner and owner is not LITERAL)
        own = self._notes.named(name) or next(named, None)
        if own and len({use.node.op_type == "Gather" for use in uses}) > 1 and not value.is_uniform:
            owners = [own] * len(uses)  # an output layer that is tied to the embedding
        roles = [self._roles.of(use, value) for use in uses]
        if value.is_single and Role.SETTING in roles and not own:
            # The 2 of a square is a literal where it halves something too.
            roles = [Role.SETTING if role is Role.OPERAND else role for role in roles]
        groups: defaultdict[Hashable, _Group] = defaultdict(lambda: _Group(None, [], []))
        for use, owner, role in zip(uses, owners, roles, strict=True):
            key = owner or (len(uses) > 1 and self._distinction(use, role, value)) or own
            if isinstance(key, Owner):
                groups.setdefault(key, _Group(key, [], []))
            groups[key].uses.append(use)
            groups[key].roles.append(role)
        ranked = sorted(
            groups.values(),
            key=lambda group: (group.owner != own, -min(max(group.roles), Role.OPERAND)),
        )
        if len(ranked) > 1 and not any(self._is_trainable(name, each, value) for each in ranked):
            return _merged_settings(ranked)
        return ranked or [_Group(None, [], [])]

    def _distinction(self, use: Use, role: Role, value: Value) -> Hashable:
        """What sets a use apart from the others of its initialiser, if no owner is recorded."""
        node, position = use
        stored = node.input[1:]
        if node.op_type == "BatchNormalization" and len(set(stored)) < len(stored):
            # Its own tensors were merged, so those of another norm that look alike were too.
            return node.output[0], position
        if role is Role.STATISTIC:
            return position, self._roles.layer(use)
        if role is Role.NONE or not value.is_uniform:
            return None
        if role is Role.SETTING:
            return role
        if not self._roles.repeats_layers and not (role is Role.OPERAND and value.is_single):
            # Unless layers run twice, this is what several of them start from, such as zeros.
            return node.output[0], position
        if role is Role.OPERAND:
            return None
        return node.op_type == "Add" or position == 2, self._roles.layer(use)

    def _is_trainable(self, name: str, group: _Group, value: Value) -> bool:
        role = max(group.roles, default=Role.OPERAND)
        if role is Role.STATISTIC:
            return False
        if group.owner:
            return group.owner.is_learned
        for recorded in (self._notes.is_marked_learned, self._notes.is_folded_from_learned):
            if (is_learned := recorded(name)) is not None:
                return is_learned
        if self._notes.has_marks and self._is_neutral_for_norms(group, value):
            return False
        if role is not Role.OPERAND:
            return role is Role.WEIGHT
        # An LSTM's bias starts as zeros and ones too, but such a mask is never added.
        is_added = any(use.node.op_type == "Add" for use in group.uses)
        if value.is_additive_mask or (value.is_binary_mask and not is_added):
            return False
        if value.is_single and (self._notes.has_marks or _LITERAL_NAME.search(name.lower())):
            return False
        return not _BUFFER_NAME.search(name.lower())

    def _is_neutral_for_norms(self, group: _Group, value: Value) -> bool:
        """ONNX asks for a scale and a bias, so exporters make them up for norms that have none."""
        return all(use.node.op_type in NORMS for use in group.uses) and value.is_uniform

    def _is_literal(self, name: str, value: Value) -> bool:
        """Whether it is one of the numbers and masks that `torch.export` stores."""
        if not self._notes.has_marks or self._notes.is_marked_learned(name):
            return False
        return value.is_single or bool(np.any(value.array < _HIDING))

    def _new_name(self, group: _Group) -> str:
        node, position = group.uses[0]
        is_bias = group.roles[0] is Role.WEIGHT and (node.op_type == "Add" or position == 2)
        slot = _SLOTS.get(node.op_type, {}).get(position, "bias" if is_bias else f"input{position}")
        name = (group.owner and group.owner.name) or f"{next(iter(node.output), '')}.{slot}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _merged_settings(groups: Iterable[_Group]) -> list[_Group]:
    """Uses that never change can stay together, so that one name still assigns them all."""
    fixed, others = _Group(None, [], []), []
    for group in groups:
        if Role.STATISTIC in group.roles or (group.owner and group.owner is not LITERAL):
            others.append(group)
        else:
            fixed.uses.extend(group.uses)
            fixed.roles.extend(group.roles)
    return [*others, fixed] if fixed.uses else others

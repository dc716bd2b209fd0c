"""Unties float initializers into variables, and decides which of those are trainable.

Exporters deduplicate equal tensors. That is harmless for inference, but in training two biases
would move as one, and a batch norm's running variance would overwrite its scale. So each tensor of
the original network gets a variable of its own again: the uses of an initializer are split into
groups, and each group reads one variable.

ONNX does not say which tensors were learned, either. The exporter's metadata decides that where
there is any. Otherwise the initializer's role, value and name do.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnc.core.dtypes import Array
from nnc.formats.onnx.initializer_roles import NORMS, InitializerValue, Role, Roles, Use
from nnc.formats.onnx.node_passes import OnnxNode, Step
from nnc.formats.onnx.protos import ModelProto, TensorProto
from nnc.formats.onnx.torch_metadata import LITERAL, Owner, TorchMetadata

_MASK_THRESHOLD = -6e4  # just above the lowest float16
_BUFFER_NAME = re.compile(
    r"(?<![a-z])(?<!log_)(eps|epsilon|freqs?|mask|mean|std|var|variance|cached?)[^a-z]*$"
)
# Converters name the literals of a network's code after their node, their place or their value.
_LITERAL_NAME = re.compile(
    r"const|scalar|^/|^onnx::|^(val_)?\d+$|/[xy][^a-z]*$|(?<![a-z])(zero|half|one|two|three|sqrt)"
)
_SLOTS = {"BatchNormalization": {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}}


class VariableSpec(NamedTuple):
    """A variable to declare, which starts with an initializer's value."""

    name: str
    is_trainable: bool
    is_constant: bool


class _Group(NamedTuple):
    """The uses that read one variable, with their roles."""

    owner: Owner | None
    uses: list[Use]
    roles: list[Role]


class Initializers:
    def __init__(
        self, model: ModelProto, nodes: Sequence[OnnxNode], stored: Sequence[TensorProto]
    ) -> None:
        """`nodes` and `stored` include those of the sub-graphs."""
        graph = model.graph
        self._roles = Roles(nodes, {tensor.name: tensor for tensor in stored})
        self._metadata = TorchMetadata(model)
        self._taken = {value.name for value in (*graph.input, *stored, *graph.output)}
        self._taken.update(name for node in nodes for name in (*node.input, *node.output))
        self._renamed: list[tuple[Use, str]] = []
        self._promoted: set[str] = set()

    def untie(self, tensor: TensorProto, read: Callable[[], Array]) -> list[VariableSpec]:
        """Returns the variables for an initializer. The first one has the initializer's name."""
        if any(map(self._roles.is_scale, self._roles.uses[tensor.name])):
            return [VariableSpec(tensor.name, is_trainable=False, is_constant=True)]
        value, variables = InitializerValue(tensor, read), []
        for alias, uses in self._aliases(tensor.name, value).items():
            if alias != tensor.name:
                self._promoted.add(alias)
            for index, group in enumerate(self._groups(alias, uses, value)):
                name = self._new_name(group) if index else alias
                self._renamed += [(use, name) for use in group.uses]
                # A variable that is split off inherits the initializer's mark only if that forbids
                # training.
                is_buffer = self._metadata.marks.get(alias) is False and not group.owner
                is_trainable = not is_buffer and self._is_trainable(name, group, value)
                is_constant = not is_trainable and self._is_literal(tensor.name, value)
                variables.append(VariableSpec(name, is_trainable, is_constant))
        return variables

    def rewire(self, steps: Iterable[Step]) -> list[Step]:
        """Makes the nodes read the new variables, and drops the Identity nodes they replace."""
        for (node, position), name in self._renamed:
            node.input[position] = name
        return self._without_promoted(list(steps))

    def _without_promoted(self, steps: Sequence[Step]) -> list[Step]:
        for graph in (graph for node, _ in steps for graph in node.graphs.values()):
            graph.steps = self._without_promoted(graph.steps)
        return [
            step
            for step in steps
            if step.node.op_type != "Identity" or self._promoted.isdisjoint(step.node.output)
        ]

    def _aliases(self, root: str, value: InitializerValue) -> dict[str, list[Use]]:
        """Groups an initializer's uses by the name of the original tensor that they read.

        The TorchScript exporter replaces each duplicate tensor with an Identity node.
        """
        found = dict(self._behind_identities(root))
        aliases: dict[str, list[Use]] = {root: []}
        modules: dict[str, str] = {}
        for name, uses in found.items():
            alias = name
            if not aliases[root] or _is_shared(found.get(root, ()), uses, value):
                alias = root
            if (module := self._metadata.module(name, uses)) is not None:
                alias = modules.setdefault(module, alias)
            aliases.setdefault(alias, []).extend(uses)
        return aliases

    def _behind_identities(self, root: str) -> Iterator[tuple[str, list[Use]]]:
        """Yields `root` and each of its copies through Identity nodes, with their direct uses."""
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

    def _groups(self, name: str, uses: Sequence[Use], value: InitializerValue) -> list[_Group]:
        """Splits uses into one group for each variable. The first group keeps `name`."""
        owners = [self._metadata.owner(use) for use in uses]
        named = (owner for owner in owners if owner and owner is not LITERAL)
        own = self._metadata.owners_by_name.get(name) or next(named, None)
        if own and len({use.node.op_type == "Gather" for use in uses}) > 1 and not value.is_uniform:
            owners = [own] * len(uses)  # an output layer that is tied to the embedding
        roles = [self._roles.of(use, value) for use in uses]
        if value.is_single and Role.SETTING in roles and not own:
            # A number that is an exponent in one place is a literal in its other uses too.
            roles = [Role.SETTING if role is Role.OPERAND else role for role in roles]
        groups: dict[Hashable, _Group] = {}
        for use, owner, role in zip(uses, owners, roles, strict=True):
            key = owner or (len(uses) > 1 and self._split_key(use, role, value)) or own
            group = groups.setdefault(key, _Group(key if isinstance(key, Owner) else None, [], []))
            group.uses.append(use)
            group.roles.append(role)
        ranked = sorted(
            groups.values(),
            key=lambda group: (group.owner != own, -min(max(group.roles), Role.OPERAND)),
        )
        if len(ranked) > 1 and not any(self._is_trainable(name, each, value) for each in ranked):
            return _merge_frozen(ranked)
        return ranked or [_Group(None, [], [])]

    def _split_key(self, use: Use, role: Role, value: InitializerValue) -> Hashable:
        """Returns a key that separates a use from the others, for when no owner is recorded."""
        node, position = use
        stored = node.input[1:]
        if node.op_type == "BatchNormalization" and len(set(stored)) < len(stored):
            # The exporter merged this norm's own tensors, so it merged those of other norms too.
            return node.output[0], position
        if role is Role.STATISTIC:
            return position, self._roles.layer(use)
        if role is Role.NONE or not value.is_uniform:
            return None
        if role is Role.SETTING:
            return role
        if not self._roles.repeats_layers and not (role is Role.OPERAND and value.is_single):
            # No layer runs twice, so this is the common initial value of several, such as zeros.
            return node.output[0], position
        if role is Role.OPERAND:
            return None
        return node.op_type == "Add" or position == 2, self._roles.layer(use)

    def _is_trainable(self, name: str, group: _Group, value: InitializerValue) -> bool:
        role = max(group.roles, default=Role.OPERAND)
        if role is Role.STATISTIC:
            return False
        if group.owner:
            return group.owner.is_learned
        for recorded in (self._metadata.marks.get, self._metadata.is_folded_from_learned):
            if (is_learned := recorded(name)) is not None:
                return is_learned
        if self._metadata.marks and self._is_neutral_for_norms(group, value):
            return False
        if role is not Role.OPERAND:
            return role is Role.WEIGHT
        # An LSTM's bias also starts as zeros and ones, but it is added, and a binary mask is not.
        is_added = any(use.node.op_type == "Add" for use in group.uses)
        if value.is_additive_mask or (value.is_binary_mask and not is_added):
            return False
        if value.is_single and (self._metadata.marks or _LITERAL_NAME.search(name.lower())):
            return False
        return not _BUFFER_NAME.search(name.lower())

    def _is_neutral_for_norms(self, group: _Group, value: InitializerValue) -> bool:
        """Returns True for a uniform scale or bias that only norms read.

        ONNX requires these inputs, so exporters invent them for norms that have none.
        """
        return all(use.node.op_type in NORMS for use in group.uses) and value.is_uniform

    def _is_literal(self, name: str, value: InitializerValue) -> bool:
        """Returns True for the scalars and masks that `torch.export` stores as initializers."""
        if not self._metadata.marks or self._metadata.marks.get(name):
            return False
        return value.is_single or bool(np.any(value.array < _MASK_THRESHOLD))

    def _new_name(self, group: _Group) -> str:
        node, position = group.uses[0]
        is_bias = group.roles[0] is Role.WEIGHT and (node.op_type == "Add" or position == 2)
        slot = _SLOTS.get(node.op_type, {}).get(position, "bias" if is_bias else f"input{position}")
        name = (group.owner and group.owner.name) or f"{next(iter(node.output), '')}.{slot}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _is_shared(original: Sequence[Use], uses: Sequence[Use], value: InitializerValue) -> bool:
    """Returns True if an Identity node leads to the same tensor, and not just to an equal one.

    Non-uniform values are equal by accident only in copies of a layer, as in a
    TransformerEncoder. So an embedding and an output layer that are equal are tied weights. An
    initializer that nothing reads directly is a TensorFlow variable, which has an Identity node
    for each read.
    """
    looked_up = [any(u.node.op_type == "Gather" for u in each) for each in (original, uses)]
    return (not original or looked_up[0] != looked_up[1]) and not value.is_uniform


def _merge_frozen(groups: Iterable[_Group]) -> list[_Group]:
    """Merges the groups that never change, so that one name still assigns them all."""
    fixed, others = _Group(None, [], []), []
    for group in groups:
        if Role.STATISTIC in group.roles or (group.owner and group.owner is not LITERAL):
            others.append(group)
        else:
            fixed.uses.extend(group.uses)
            fixed.roles.extend(group.roles)
    return [*others, fixed] if fixed.uses else others

"""The arguments of a file and of its blocks, and their substitution for `$name`.

Only a file with an `arguments` section is substituted at its top level. In any other, `$y` is an
ordinary name there.
"""

from __future__ import annotations

import os
import re
import string
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from nnc.core.dims import Dim
from nnc.core.errors import ParameterError, brief, suggestion
from nnc.formats.yaml import limits
from nnc.formats.yaml.document import Entry, List, Map, Scalar, check_limits
from nnc.formats.yaml.syntax import computed

Arguments: TypeAlias = Mapping[str, Entry]

INDEX = "index"
"""The argument that holds the number of a repetition, unless the file declares that name."""
_MENTION_OF_INDEX = re.compile(rf"\$\{{?{INDEX}\b")


def declared_arguments(owner: Map) -> dict[str, tuple[Entry, Entry | None]]:
    """Reads the `arguments` of a file or a block into {name: (key, default)}."""
    declared = owner.get("arguments").named_values()
    for name, (key, _) in declared.items():
        if not (name.isidentifier() and name.isascii()):
            raise key.error(f"an argument's name is ASCII letters, digits and _, found {name!r}")
    return declared


def apply_file_arguments(root: Map, given: Mapping[str, object]) -> Map:
    """Substitutes everywhere but in `blocks`, and leaves the final values in `arguments`."""
    declared = declared_arguments(root)
    for name in given:
        if name not in declared:
            advice = suggestion(name, declared) if declared else ": the file declares none"
            message = f"unknown argument {brief(name)}{advice}"
            raise root.get("arguments").error(message, ParameterError)
    if "arguments" not in root:
        return root
    values: dict[str, Entry] = {}
    for name, (key, default) in declared.items():
        if name in given:
            values[name] = _entry_for(given[name], key)
        elif default is None:
            message = f"the argument {name!r} has no default, so it needs a value"
            raise key.error(message, ParameterError)
        else:
            values[name] = _default(default, values, key)
    final = Map(root["arguments"].mark, [(declared[name][0], values[name]) for name in values])
    kept = {"arguments": final, "blocks": root.get("blocks")}
    sections = root.pairs.items()
    return Map(root.mark, [(k, kept.get(n) or substitute(v, values)) for n, (k, v) in sections])


def substitute(entry: Entry, arguments: Arguments) -> Entry:
    """Replaces each `$name` in `entry`. A `$name` on its own may become a list or a mapping."""
    if isinstance(entry, Scalar):
        return _substitute_scalar(entry, arguments) if "$" in entry.text else entry
    if isinstance(entry, List):
        return List(entry.mark, [substitute(child, arguments) for child in entry.entries])
    pairs = entry.as_map().pairs.values()
    filled = [(substitute(key, arguments), substitute(value, arguments)) for key, value in pairs]
    return Map(entry.mark, filled)


def mentions_index(entry: Entry) -> bool:
    if isinstance(entry, Scalar):
        return bool(_MENTION_OF_INDEX.search(entry.text.replace("$$", "")))
    if isinstance(entry, List):
        return any(map(mentions_index, entry.entries))
    return any(mentions_index(each) for pair in entry.as_map().pairs.values() for each in pair)


def check_length(entry: Entry, length: int) -> None:
    if length > limits.TEMPLATE_CHARACTERS:
        raise entry.error(f"this text is limited to {limits.TEMPLATE_CHARACTERS} characters")


def _default(default: Entry, earlier: Arguments, key: Entry) -> Entry:
    """Computes arithmetic on earlier arguments now, so that no use of it needs parentheses."""
    entry = substitute(default, earlier)
    is_template = entry is not default and entry.mark is default.mark
    if is_template and isinstance(entry, Scalar) and (result := computed(entry.text)) != entry.text:
        return _entry_for(result, key)
    return entry


def _entry_for(value: object, key: Entry, depth: int = 0) -> Entry:
    """Converts a caller's value to an entry, whose errors point at the argument's declaration."""
    mark = key.mark
    check_limits(mark, 0, depth)
    if isinstance(value, Scalar):
        return Scalar(mark, value.text, value.quoted)
    if isinstance(value, Entry):
        value = value.value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str | Dim | np.dtype | os.PathLike):
        return Scalar(mark, str(value), quoted=True)
    if isinstance(value, list | tuple):
        return List(mark, [_entry_for(each, key, depth + 1) for each in value])
    if isinstance(value, Mapping):
        pairs = ([_entry_for(each, key, depth + 1) for each in pair] for pair in value.items())
        return Map(mark, [(name, entry) for name, entry in pairs])
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64):
        return Scalar(mark, "null" if value is None else str(value))
    raise key.error(
        f"the argument {key.name()!r} must be a number of at most 64 bits, text, a list or a "
        f"mapping, found {brief(value)}",
        ParameterError,
    )


def _substitute_scalar(entry: Scalar, arguments: Arguments) -> Entry:
    if entry.text[0] == "$" and (argument := arguments.get(entry.text[1:])):
        return argument
    template = string.Template(entry.text)
    if not template.is_valid():
        raise entry.error("expected an argument's name after $; write $$ for the sign itself")
    names = template.get_identifiers()
    for name in names:
        if name not in arguments:
            advice = ": only a block that is used with 'repeat' has one" if name == INDEX else ""
            raise entry.error(f"unknown argument {name!r}{advice or suggestion(name, arguments)}")
        if entry.text == f"${{{name}}}":
            return arguments[name]
    texts = {name: arguments[name].name() for name in names}
    for text in (entry.text, *texts.values()):
        check_length(entry, len(text))
    text = template.substitute(texts)
    check_length(entry, len(text))
    return Scalar(entry.mark, text, entry.quoted)

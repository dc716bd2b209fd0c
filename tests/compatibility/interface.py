"""Takes a snapshot of the public interface, with a line for each name. At a release, run

python -m tests.compatibility.interface > tests/compatibility/released.txt

The names come from public.toml and are never discovered, so a release freezes nothing by accident.
Options of the command line need no list, since `--help` offers all of them to users.
"""

import argparse
import builtins
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import nnc
from nnc import cli

_LISTED = tomllib.loads(Path(__file__).with_name("public.toml").read_text("utf-8"))
# For each public module and class, the names of its public attributes.
PUBLIC = {owner: names.split() for owner, names in _LISTED.items()}
MODULES = [owner for owner in PUBLIC if inspect.ismodule(pkgutil.resolve_name(owner))]
# Users are given these, and never construct them.
GIVEN = (nnc.Command, nnc.DType, nnc.Plan, nnc.Session, nnc.Symbol, nnc.Tensor, nnc.Trainer)


def interface():
    """Maps each public name to its signature, or to "" if it has none."""
    found = {}
    for module in MODULES:
        for name in PUBLIC[module]:
            value = getattr(pkgutil.resolve_name(module), name)
            describe = describe_command if module == "nnc.cmd" else describe_value
            found |= describe(f"{module}.{name}", value)
    return found | options("nnc", cli._parser())


def describe_command(name, command):
    return {
        name: signature(command),
        f"{name}:inputs": slots(command.inputs),
        f"{name}:outputs": slots(command.outputs),
    }


def describe_value(name, value):
    if not inspect.isclass(value):
        return {name: signature(value) if inspect.isfunction(value) else ""}
    if issubclass(value, Exception):
        bases = [b for b in value.__mro__[1:-2] if b.__name__ in (*PUBLIC["nnc"], *vars(builtins))]
        return {f"{name}:is:{base.__name__}": "" for base in bases}
    found = {name: "" if issubclass(value, GIVEN) else signature(value)}
    for member in members(value):
        attribute = getattr(value, member)
        found[f"{name}.{member}"] = signature(attribute) if inspect.isfunction(attribute) else ""
    return found


def members(kind):
    """Returns the members that are listed for a class and for its bases."""
    classes = (owner for owner in PUBLIC if owner not in MODULES)
    bases = (owner for owner in classes if issubclass(kind, pkgutil.resolve_name(owner)))
    return sorted({member for base in bases for member in PUBLIC[base]})


def signature(function):
    """Formats a signature without its annotations, which are free to change."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(" at 0x[0-9a-f]+", "", text)


def slots(declared):
    """Formats slots as a signature, since they too are positional and may be optional."""
    names = [name.strip() for name in declared.split(",") if name.strip()]
    return f"({', '.join(name.replace('?', '=None') for name in names)})"


def options(prefix, parser):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= options(f"{prefix}:{name}", subparser)
        else:
            flags = action.option_strings or [action.dest.upper()]
            found |= {f"{prefix}:{flag}": "" for flag in flags}
    return found


if __name__ == "__main__":
    for name, details in interface().items():
        print(f"{name} {details}".strip())

"""Lists the public interface, a line for each name. At a release, run

python -m tests.compatibility.interface > tests/compatibility/released.txt
"""

import argparse
import inspect
import re

import nnc
import nnc.extend
import nnc.testing
from nnc import cli

SPECIAL_METHODS = {
    *("__array__", "__bool__", "__call__", "__contains__", "__dlpack__", "__dlpack_device__"),
    *("__enter__", "__exit__", "__float__", "__getitem__", "__int__", "__iter__", "__len__"),
}
# Users are given these, and never construct them.
GIVEN = (nnc.Command, nnc.DType, nnc.Plan, nnc.Symbol, nnc.Tensor, nnc.Trainer)


def interface():
    """What follows each name: a signature, the names of slots or bases, or nothing."""
    found = {}
    for module in (nnc, nnc.schedules, nnc.extend, nnc.testing):
        for name in module.__all__:
            found |= describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in vars(nnc.cmd).items():
        if inspect.isclass(command) and issubclass(command, nnc.Command):
            found[f"nnc.cmd.{name}"] = signature(command)
            found[f"nnc.cmd.{name}:inputs"] = slots(command.inputs)
            found[f"nnc.cmd.{name}:outputs"] = slots(command.outputs)
    return found | options("nnc", cli._parser())


def describe(name, value):
    if not inspect.isclass(value):
        return {name: signature(value) if inspect.isfunction(value) else ""}
    if issubclass(value, Exception):
        return {f"{name}:is:{base.__name__}": "" for base in value.__mro__[1:-2]}
    found = {name: "" if issubclass(value, GIVEN) else signature(value)}
    own = [base for base in value.__mro__ if base.__module__.startswith("nnc")]
    for member in sorted({member for base in own for member in vars(base)}):
        if member in SPECIAL_METHODS or not member.startswith("_"):
            method = getattr(value, member, None)
            found[f"{name}.{member}"] = signature(method) if inspect.isfunction(method) else ""
    return found


def signature(function):
    """Without annotations, which may be respelled."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(" at 0x[0-9a-f]+", "", text)


def slots(declared):
    """As a signature, since they too are positional and may be optional."""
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

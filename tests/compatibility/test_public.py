"""The list in public.toml agrees with the package, and alone decides what a release freezes."""

import builtins
import inspect
import math
import pkgutil
from pathlib import Path

import pytest

import nnc
from nnc.expressions import functions
from tests.compatibility.interface import MODULES, PUBLIC, interface, members


def test_every_released_name_is_listed():
    listed = {f"{module}.{name}" for module in MODULES for name in PUBLIC[module]}
    for owner in PUBLIC.keys() - MODULES:
        listed |= {f"{owner}.{member}" for member in members(pkgutil.resolve_name(owner))}
    lines = Path(__file__).with_name("released.txt").read_text("utf-8").splitlines()
    released = {line.split()[0].partition(":")[0] for line in lines}
    assert released - listed == {"nnc"}  # the options of the command line


@pytest.mark.parametrize("owner", PUBLIC)
def test_every_listed_name_exists(owner):
    assert [name for name in PUBLIC[owner] if not hasattr(pkgutil.resolve_name(owner), name)] == []


@pytest.mark.parametrize("owner", PUBLIC)
def test_every_listed_class_and_function_has_a_docstring(owner):
    """The API reference is made of them. Operators are described in the manual instead."""
    for name in PUBLIC[owner]:
        value = getattr(pkgutil.resolve_name(owner), name)
        if inspect.isclass(value):
            assert value.__doc__, name
        elif not name.startswith("__") and (inspect.isroutine(value) or type(value) is property):
            assert inspect.getdoc(value), name


@pytest.mark.parametrize("owner", sorted(PUBLIC.keys() - MODULES))
def test_every_listed_class_is_in_a_listed_module(owner):
    module, _, name = owner.rpartition(".")
    assert name in PUBLIC[module]


@pytest.mark.parametrize("module", [module for module in MODULES if module != "nnc.cmd"])
def test_a_module_exports_what_is_listed(module):
    exported = {*pkgutil.resolve_name(module).__all__}
    if module == "nnc":
        exported |= {*functions.__all__, "compile", "linalg", "random", "seed"}
    assert sorted(exported) == sorted(PUBLIC[module])


def test_a_star_import_hides_no_built_in_and_no_standard_module():
    assert not {*nnc.__all__} & {*vars(builtins), *vars(math), "random"}


def test_every_command_in_cmd_is_listed():
    classes = inspect.getmembers(nnc.cmd, inspect.isclass)
    commands = [name for name, value in classes if issubclass(value, nnc.Command)]
    assert commands == sorted(PUBLIC["nnc.cmd"])


def test_a_snapshot_has_a_name_only_once_it_is_listed(monkeypatch):
    before = interface()
    monkeypatch.setattr(nnc.Graph, "novelty", lambda self, x=1: x, raising=False)
    assert interface() == before
    monkeypatch.setitem(PUBLIC, "nnc.Graph", [*PUBLIC["nnc.Graph"], "novelty"])
    added = dict.fromkeys(["nnc.Graph.novelty", "nnc.Trainer.novelty"], "(self, x=1)")
    assert interface() == before | added


@pytest.mark.parametrize(
    "name", ["Graph.function", "Graph.from_function", "Symbol.origin", "Command.is_pure"]
)
def test_internals_without_an_underscore_stay_out_of_a_snapshot(name):
    pkgutil.resolve_name(f"nnc:{name}")
    assert f"nnc.{name}" not in interface()

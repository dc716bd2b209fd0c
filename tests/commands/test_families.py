"""The backends mirror commands/: a command's code lies in the module named after its family."""

import importlib
import json
import pkgutil

import pytest

import nnc.commands
from nnc.commands.framework.base import Forward
from nnc.commands.framework.registry import registered
from tests.promises.process import run_python

FAMILIES = [
    module.name for module in pkgutil.iter_modules(nnc.commands.__path__) if not module.ispkg
]


def declarations(family):
    """The family's commands. Unlike their base classes, they have names in lower case."""
    module = importlib.import_module(f"nnc.commands.{family}")
    return [
        value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Forward) and name.islower()
        if value.__module__ == module.__name__
    ]


@pytest.fixture(scope="module")
def registrations():
    """Maps "package command direction" to the module whose import registered that entry."""
    printed = run_python(f"""
        import importlib, json, traceback
        from nnc.backends.base import Implementations

        found = {{}}

        def update(table, entries):
            frames = (frame for frame, _ in traceback.walk_stack(None))
            module = next(f for f in frames if f.f_code.co_name == "<module>").f_globals["__name__"]
            for declaration, backward in entries:
                found[f"{{module.split('.')[2]}} {{declaration.name}} {{backward}}"] = module
            dict.update(table, entries)

        Implementations.update = update
        importlib.import_module("nnc.backends.reference")
        for family in {FAMILIES}:
            importlib.import_module(f"nnc.backends.lowering.{{family}}")
        print(json.dumps(found))
    """)
    return json.loads(printed)


def test_every_module_beside_the_packages_is_a_family():
    assert all(map(declarations, FAMILIES))
    assert {each for family in FAMILIES for each in declarations(family)} >= {*registered.values()}


@pytest.mark.parametrize("package", ["lowering", "reference"])
def test_a_command_is_registered_by_the_module_of_its_family(registrations, package):
    expected = {
        f"{package} {declaration.name} {backward}": f"nnc.backends.{package}.{family}"
        for family in FAMILIES
        for declaration in declarations(family)
        for backward in (False, True)[: 1 + (declaration.backward_reads is not None)]
    }
    # Only the backends of single devices have these, and the reference rewrites nothing.
    quantized = [f"quantized_{name}" for name in ("product", "gradient", "embedding", "pool")]
    fused = [f"fused_{name}" for name in ("elementwise", "horizontally", "norm", "batch_norm")]
    for name in ("tied_embedding", *fused, *quantized):
        del expected[f"{package} {name} False"]
    if package == "reference":
        for name in ("fused", "fused_mask", "expanded_depthwise", "rotary_tables"):
            del expected[f"reference {name} False"]
    assert {key: m for key, m in registrations.items() if key.startswith(package)} == expected


def test_finding_a_lowering_imports_no_other_family():
    printed = run_python(f"""
        import sys
        import nnc

        nnc.cmd.top_k(1)(nnc.tensor([1.0, 2.0]))
        print([f for f in {FAMILIES} if f"nnc.backends.lowering.{{f}}" in sys.modules])
    """)
    # top_k gathers its values as gather_elements does. The CPU backend has attention kernels.
    assert printed == str(["attention", "indexing", "sorting"])

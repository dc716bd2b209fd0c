"""Imports point from each layer to those before it, and heavy libraries wait until needed."""

import ast
import functools
from pathlib import Path

import pytest

from tests.promises.process import run_python

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("native", "core", "commands", "cmd", "schedules", "backends", "execute", "extend", "testing"),
    *("ir", "expressions", "linalg", "random", "compiler", "runtime", "formats", "graph", "nn"),
    *("training", "inspection", "transforms", "quantization", "onnx_backend", "cli"),
]
# The package's front door and its entry point may use every layer.
ABOVE_ALL = {"__init__", "__main__"}
LARGEST_CIRCLE = 7


def sources(layer):
    folder = next((path for path in (ROOT / layer, ROOT / "nnc" / layer) if path.is_dir()), None)
    return sorted(folder.rglob("*.py")) if folder else [ROOT / "nnc" / f"{layer}.py"]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["nnc", *(part for part in parts if part not in ("nnc", "__init__"))])


MODULES = {module_name(path): path for layer in LAYERS for path in sources(layer)}


@functools.cache
def imports(path):
    package = module_name(path.with_stem("__init__"))
    return list(names_imported(path.read_text(encoding="utf-8"), package))


def names_imported(source, package):
    """All that a module may import: in functions, for type checkers, and by name at run time."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{package} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and node.value in MODULES:
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from modules_matching(node.args[0], package)


def modules_matching(name, package):
    """The modules that an f-string may name: all that begin as it does."""
    if not isinstance(name, ast.JoinedStr):
        return []
    text = ast.unparse(name)[2:].replace("{__package__}", package).replace("{__name__}", package)
    return [module for module in MODULES if module.startswith(text.partition("{")[0])]


def offenders(paths, *prefixes):
    return [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imports(path)
        if f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes))
    ]


@functools.cache
def imported_modules(module):
    names = imports(MODULES[module])
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & {*MODULES}


@functools.cache
def reachable(module):
    found, pending = set(), [module]
    while pending:
        new = imported_modules(pending.pop()) - found
        found |= new
        pending += new
    return found


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from nnc.graph import plan",
        "if TYPE_CHECKING:\n    import nnc.graph.plan",
        "TABLE = {'Plan': 'nnc.graph.plan'}",
        "lazy.import_module(f'nnc.{name}')",
        "lazy.import_module(f'{__package__}.{name}')",
    ],
)
def test_deferred_imports_and_those_by_name_are_seen(source):
    assert "nnc.graph.plan" in names_imported(source, "nnc.graph")


def test_circles_of_imports_are_small():
    circles = {frozenset(b for b in reachable(a) if a in reachable(b)) for a in MODULES}
    assert [sorted(circle) for circle in circles if len(circle) > LARGEST_CIRCLE] == []


def test_every_module_has_a_layer():
    package = ROOT / "nnc"
    modules = {path.stem for path in package.glob("*.py")}
    modules |= {path.parent.name for path in package.glob("*/__init__.py")}
    assert modules - ABOVE_ALL == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_point_to_earlier_layers(layer):
    allowed = [f"nnc.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]]
    paths = sources(layer)
    assert set(offenders(paths, "nnc")) <= set(offenders(paths, *allowed))


def test_commands_know_no_arithmetic():
    assert not offenders(sources("commands"), "nnc.native")


def test_no_backend_falls_back_to_the_reference():
    others = [path for path in sources("backends") if "reference" not in path.parts]
    assert not offenders(others, "nnc.backends.reference")


def test_pytorch_is_only_a_peer():
    assert not offenders([path for layer in LAYERS for path in sources(layer)], "torch")


def test_running_a_graph_file_imports_only_what_it_uses():
    printed = run_python(f"""
        import sys
        import nnc.cli

        graph = nnc.load({str(ROOT / "tests/training/fixtures/version-1/model.yaml")!r})
        feed = {{
            name: nnc.zeros([size if type(size) is int else 2 for size in x.shape], x.dtype)
            for name, x in graph.inputs.items()
        }}
        graph.compile().run(feed)
        unused = {{"nnc.compiler.gradients", "nnc.training", "nnc.backends.cuda", "numpy.random"}}
        print(sorted((unused | {{"nnc.backends.lowering.recurrence"}}) & set(sys.modules)))
    """)
    assert printed == "[]"


def test_running_a_command_imports_nothing_optional():
    printed = run_python("""
        import sys
        import nnc

        nnc.cmd.relu()(nnc.zeros(4))
        optional = {"ml_dtypes", "nnc.backends.reference", "safetensors", "setuptools", "yaml"}
        print(sorted(optional & set(sys.modules)))
    """)
    assert printed == "[]"

"""Mistakes are refused when they are registered, and installed packages are found by name."""

import sys

import numpy as np
import pytest

import nnc
from nnc import cmd, extend
from nnc.cli import main
from nnc.commands.framework.registry import registered
from nnc.commands.framework.validation import check_declaration
from tests.promises.process import run_python


def declare(base=extend.Forward, annotations=None, **fields):
    fields = {"infer": lambda self, **inputs: inputs["x"], "__module__": __name__} | fields
    fields["__annotations__"] = annotations or {}
    return extend.register(type(base)("mine", (base,), fields))


def test_built_in_declarations_meet_the_same_rules():
    assert "convolution" in registered
    for declaration in registered.values():
        check_declaration(declaration)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "relu"}, "a command named 'relu' is already registered"),
        ({"name": "my op"}, "name must be a word"),
        ({"base": cmd.relu}, "must derive from Forward, not the built-in relu"),
        ({"inputs": ["x"]}, "inputs must be text"),
        ({"inputs": "x; w"}, "inputs must list Python names, found 'x;'"),
        ({"inputs": "x..., w"}, "only the last slot of inputs may be variadic"),
        ({"outputs": ""}, "outputs must name a slot"),
        ({"outputs": "x"}, "both called 'x'"),
        ({"inputs": "x, dx", "backward_reads": "dy"}, "both called 'dx'"),
        ({"backward_reads": "dy, w"}, "backward_reads cannot name 'w'"),
        ({"no_gradient": "w"}, "no_gradient cannot name 'w'"),
        ({"in_place": "x=y"}, "in_place cannot name 'x'"),
        ({"infer": lambda self, a: a}, "it needs a method infer(self, x)"),
        ({"annotations": {"gain": float}}, "gain must have a parameter type"),
        ({"annotations": {"gain": "Nmuber"}}, "annotations cannot be read"),
        ({"annotations": {"out": extend.Flag}}, "'out' is reserved"),
        ({"annotations": {"k": extend.Count}, "k": 0}, "k must be at least 1, found 0"),
    ],
)
def test_bad_declarations(fields, message):
    with pytest.raises(nnc.ParameterError) as refusal:
        declare(**fields)
    assert message in str(refusal.value)
    assert "mine" not in registered


@pytest.mark.parametrize("answer", [None, (2, 3), extend.Spec((2,), "float8")])
def test_bad_rules(answer):
    with pytest.raises(nnc.Error, match=r"^mine: "):
        declare(infer=lambda self, x: answer)()(np.zeros(2))


def test_bad_implementations(declared):
    for decorator, function, message in [
        (extend.forward(cmd.relu), lambda command, x: x, "name a backend of your own"),
        (extend.forward(declared, backend="cuda"), lambda command, x: x, "run on the CPU"),
        (extend.forward(declared, backend="a:b"), lambda command, x: x, "must be a word"),
        (extend.forward(declared), lambda x: x, "the command comes first"),
        (extend.forward(declared), lambda command, a: a, "power: it has no slot 'a'"),
        (extend.forward(declared, accepts=True), lambda command, x: x, "expected a function"),
        (extend.backward(declared), lambda command, dy, y: y, "it has no slot 'y'"),
        (extend.backward(cmd.argmax, backend="mine"), lambda command: 0, "no backward"),
    ]:
        with pytest.raises(nnc.Error, match=message):
            decorator(function)
    with pytest.raises(nnc.ParameterError, match="the class of a registered command"):
        extend.forward(declared())
    with pytest.raises(nnc.DeviceError, match="power: backend 'cpu' does not implement it"):
        declared()(np.zeros(2))


PLUGIN = """
from nnc import cmd, extend

@extend.register
class double(extend.Forward):
    "Twice `x`."

    def infer(self, x):
        return x

extend.forward(double)(lambda command, x: 2 * x)
extend.forward(cmd.tanh, backend="flat")(lambda command, x: 0 * x)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(module, source, name="double"):
        metadata = tmp_path / f"{module}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(
            f"[nnc.commands]\n{name} = {module}\n[nnc.backends]\nflat = {module}\n"
        )
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("plugin", None)


def test_a_graph_file_finds_an_installed_command(install, tmp_path, capsys):
    install("plugin", PLUGIN)
    path = tmp_path / "model.yaml"
    text = "{nnc: 1, inputs: {x: {shape: [2]}}, nodes: [{cmd: NAME, out: y}], outputs: [y]}"
    for name, ending in [("plugin", "unknown command 'plugin'"), ("doubel", "mean 'double'?")]:
        path.write_text(text.replace("NAME", name))
        assert main(["check", str(path)]) == 1
        assert ending in capsys.readouterr().err
    assert "plugin" not in sys.modules
    path.write_text(text.replace("NAME", "double"))
    assert main(["check", str(path)]) == 0
    assert nnc.load(path).compile().run({"x": [1, 2]})["y"].tolist() == [2, 4]


def test_a_program_keeps_a_name_that_it_had_before_nnc(tmp_path):
    graph = nnc.Graph()
    graph.output("y", graph.add(cmd.softplus(), [graph.input("x", [2])]))
    assert type(declare(name="softplus")()) is type(nnc.command("softplus"))
    with pytest.raises(nnc.Error, match="already registered"):
        declare(name="softplus")
    with pytest.raises(nnc.Error, match="must be registered to be saved"):
        graph.save(tmp_path / "model.yaml")


def test_so_does_an_installed_package(install):
    install("plugin", PLUGIN.replace("double", "mish"), "mish")
    assert nnc.command("mish")(np.ones(1)).tolist() == [2]
    assert nnc.command("elu") is cmd.elu()


def test_an_installed_backend(install):
    install("plugin", PLUGIN)
    assert cmd.tanh()(np.ones(2), backend="flat").tolist() == [0, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [(f"{PLUGIN}\n1 / 0", "cannot load 'double' from plugin: Zero"), ("", "registers no command")],
    ids=["raises", "empty"],
)
def test_a_broken_package_is_refused_every_time(install, source, message):
    install("plugin", source)
    for _ in range(2):
        with pytest.raises(nnc.Error, match=message):
            nnc.command("double")


def test_two_packages_with_one_name(install):
    install("plugin", PLUGIN)
    install("rival", PLUGIN)
    with pytest.raises(nnc.Error, match=r"several packages offer 'double' .*: plugin, rival"):
        nnc.command("double")


def test_known_names_cost_nothing():
    printed = run_python("""
        import sys
        import nnc

        nnc.command("relu")(nnc.zeros(4), backend="cpu")
        nnc.command("mish")
        lazy = {"importlib.metadata", "nnc.extend", "nnc.testing"}
        lazy.add("nnc.commands.framework.validation")
        print(sorted(lazy & set(sys.modules)))
        import nnc.testing
        print(sorted({"ml_dtypes", "pytest", "torch"} & set(sys.modules)))
    """)
    assert printed.split() == ["[]", "[]"]

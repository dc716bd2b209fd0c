import itertools
import os
import random
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import yaml

import nnc
from nnc import cmd
from nnc.formats.yaml import limits, writer
from tests.formats.describe import describe

AWKWARD_NAMES = [
    *["null", "~", "on", "1e-5", "010", "inf", "<<", "^", "$x", "/x", "*a", "&a", "!t", "- a"],
    *["a: b", "a, b", "[a]", "{a}", "# a", "'", '"', " a ", "a\nb", "\t", "\0", "\x85", "\u2028"],
    *["\ufeff", "größe 😀", "relu#1", "tensor#1", "__metadata__", "=", "?", "a" * 2000],
]


@pytest.fixture
def round_trip(tmp_path):
    def round_trip(graph):
        graph.save(tmp_path / "m.yaml")
        loaded = nnc.load(tmp_path / "m.yaml")
        assert describe(loaded) == describe(graph)
        return loaded

    return round_trip


def linear(size=2):
    g = nnc.Graph()
    x, w = g.input("x", ("batch", size)), g.parameter("w", np.full((size, 2), size, np.float32))
    h = g.add(cmd.gemm(), [x, w, g.constant("bias", [0.1, 2])], out="h")
    g.output("y", g.add(cmd.softmax(axis=0), [h[:, ::-1]]))
    return g


def test_a_saved_file_reads_well(tmp_path):
    linear().save(tmp_path / "m.yaml")
    assert sorted(os.listdir(tmp_path)) == ["m.safetensors", "m.yaml"]
    assert (tmp_path / "m.yaml").read_text().splitlines() == [
        "nnc: 1",
        "weights: m.safetensors",
        "inputs:",
        "  x: {shape: [batch, 2]}",
        "parameters:",
        "  w: {shape: [2, 2]}",
        "constants:",
        "  bias: {data: [0.1, 2.0], dtype: float32}",
        "nodes:",
        "- {cmd: gemm, in: [x, w, bias], out: h}",
        "- {view: slice, in: h, out: slice#1, index: ':, ::-1'}",
        "- {cmd: softmax, in: slice#1, out: softmax#2, axis: 0}",
        "outputs:",
        "  y: softmax#2",
    ]


def test_an_empty_graph(round_trip, tmp_path):
    round_trip(nnc.Graph())
    assert os.listdir(tmp_path) == ["m.yaml"]


@pytest.mark.parametrize("dtype", nnc.DType)
def test_every_bit_of_every_dtype(round_trip, dtype):
    g, rng = nnc.Graph(), np.random.default_rng(0)
    g.input("x", ("n", 0), dtype)
    for index, shape in enumerate([(), (0, 3), (40, 9), *[(2, 4)] * 50]):
        bits = rng.integers(0, 2 if dtype == "bool" else 256, (*shape, dtype.itemsize), np.uint8)
        g.parameter(f"p{index}", bits.view(dtype.numpy)[..., 0])
        g.constant(f"c{index}", bits.view(dtype.numpy)[..., 0])
    if dtype.is_float:
        g.constant("special", nnc.tensor([np.nan, -np.inf, -0.0], dtype))
    assert list(round_trip(g).constants) == list(g.constants)


@pytest.mark.parametrize("size", [2, 100])
def test_a_bound_tensor_is_saved_as_a_constant(round_trip, size):
    g, bound = nnc.Graph(), np.arange(2.0 * size).reshape(size, 2).T
    g.output("y", g.add(cmd.relu(), [bound]))
    bound += 1
    (constant,) = round_trip(g).constants.values()
    assert constant.tolist() == bound.tolist()


@pytest.mark.parametrize("role", ["input", "parameter", "constant", "node", "output"])
def test_awkward_names(round_trip, tmp_path, role):
    g = nnc.Graph()
    x = g.input("x", ("null", "on", "inf", "größe"))
    make = {
        "input": lambda name: g.input(name, ()),
        "parameter": lambda name: g.parameter(name, 1.0),
        "constant": lambda name: g.constant(name, 1.0),
        "node": lambda name: g.add(cmd.relu(), [x], out=name),
        "output": lambda name: g.output(name, x),
    }[role]
    for symbol in [make(name) for name in AWKWARD_NAMES]:
        g.add(cmd.tanh(), [symbol])
    for name in AWKWARD_NAMES:
        g.output(name)
    round_trip(g)
    assert list(yaml.safe_load((tmp_path / "m.yaml").read_bytes())["outputs"]) == AWKWARD_NAMES


@pytest.mark.parametrize(
    "alpha", [np.nan, np.inf, -np.inf, -0.0, 1e-5, 1e22, 1.0, 2**63, 0.1 + 0.2]
)
def test_parameters_of_commands(round_trip, alpha):
    g = nnc.Graph()
    x = g.add(cmd.add(alpha=alpha), [g.input("x", (1, 1, 9, 9))] * 2)
    g.add(cmd.max_pool([3, 2], padding=[[1, 2], 0], ceil_mode=True), [x])
    g.add(cmd.reduce_sum(axis=[]), [x])
    assert repr(round_trip(g).nodes[0].operation.alpha) == repr(alpha)


def test_views(round_trip):
    g = nnc.Graph()
    x = g.input("x", ("n", 4, 6))
    n = x.shape[0]
    x[()], x[...], x[-1], x[None], x[np.int64(1) :, None, ..., 5:0:-2], x[:, :2:], x[::2]
    x.reshape(-1), x.reshape(2 * n, "12"), x[0, 0, :1].reshape(()), x.permute(-1, 0, 1)
    x.view((2, 3)), x.view((n, 2), n - 1, (24, -1)), x.view((1, 2, 2), offset=(0, 1, 1))
    x[0].view((), 3, ())
    round_trip(g)


def test_empty_slots_and_outputs_that_cannot_be_inferred(round_trip):
    g = nnc.Graph()
    x, c = g.input("x", ("n", 3, "h")), g.input("c", 3)
    g.add(cmd.batch_norm(training=True), [x, None, c, c, c], out=["y", None, "var"])
    pooled = g.add(cmd.average_pool(2), [x[1:-1]])
    g.add(cmd.set(value=1), [], out=[{"like": pooled}, {"name": "i", "shape": (), "dtype": "int8"}])
    g.add(cmd.add().backward, [x], out=[None, {"name": "db", "shape": (3, 1)}])
    g.add(cmd.reduce_sum().backward, [g.add(cmd.reduce_sum(), [x]), x])
    g.add(cmd.data_transfer().backward, [x, c], out=["dx", None])
    g.add(cmd.relu().backward, [x, None, x], out=[])
    round_trip(g)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(round_trip, seed):
    rng, g = random.Random(seed), nnc.Graph()
    pool = [g.input("a", ("n", 4, "w")), g.input("b", ("m", 4, 6)), g.input("c", 4)]
    pool.append(g.parameter("k", np.ones((4, 4, 3), np.float32)))
    commands = [
        *[cmd.add(), cmd.mul(), cmd.gemm(transpose_a=True), cmd.tanh(), cmd.data_transfer()],
        *[cmd.convolution(stride=2), cmd.convolution_transpose(), cmd.average_pool(2)],
        *[cmd.reduce_mean(axis=1), cmd.batch_norm(training=True), cmd.index_select()],
    ]
    while len(g.nodes) < 40:
        command, inputs = rng.choice(commands), rng.choices(pool, k=rng.randint(1, 2))
        try:
            g.add(command, inputs)
            _, sources, results = g.nodes[-1]
            pool += [results[0], results[0][rng.randint(-2, 1) :: rng.choice([1, 2, -1])]]
            wanted = [s and rng.choice([None, {"like": s}]) for s in sources]
            g.add(command.backward, [*results, *sources, *results], out=wanted)
        except nnc.Error:
            continue
    round_trip(g)


def test_saving_again_keeps_permissions(tmp_path):
    linear().save(tmp_path / "m.yaml")
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    linear().save(tmp_path / "m.yaml")
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o640] * 2


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("stop", range(3))
def test_a_save_stopped_after_any_rename_leaves_a_pair(tmp_path, monkeypatch, stop, has_links):
    folder, killed = tmp_path / "live", tmp_path / "killed"
    folder.mkdir()
    linear(2).save(folder / "m.yaml")
    renames, replace = itertools.count(), Path.replace

    def interrupted(source, target):
        replace(source, target)
        if next(renames) == stop:
            shutil.copytree(folder, killed)  # what a kill, which cleans nothing up, would leave
            raise KeyboardInterrupt

    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", interrupted)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(KeyboardInterrupt):
        linear(3).save(folder / "m.yaml")
    for remains in (folder, killed):
        assert describe(nnc.load(remains / "m.yaml")) == describe(linear(3))


def fill_the_disk(path, *unused, **options):
    with path.open("wb") as file:
        file.write(b"half")
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (writer, "write_safetensors", fill_the_disk, "No space left"),
        (Path, "write_bytes", fill_the_disk, "No space left"),
        (Path, "replace", fill_the_disk, "No space left"),
        (limits, "NODES", 2, "limited to 2 nodes"),
    ],
)
def test_a_failed_save_changes_nothing(tmp_path, monkeypatch, owner, name, fault, cause):
    linear(2).save(tmp_path / "m.yaml")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(nnc.FileError, match=cause):
        linear(3).save(tmp_path / "m.yaml")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["m.safetensors", "absent/m.onnx", "absent/m.yaml", "."])
def test_bad_destinations(tmp_path, name):
    with pytest.raises(nnc.FileError):
        linear().save(tmp_path / name)
    assert not os.listdir(tmp_path)

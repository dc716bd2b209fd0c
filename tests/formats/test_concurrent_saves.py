"""A graph file keeps its own weights when loads and saves overlap. Each overlap is staged."""

import errno
import fcntl
import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnc
from nnc import cmd
from nnc.formats import files
from nnc.formats.yaml import document, graph_file
from nnc.formats.yaml.weight_loader import WeightLoader

PATH = Path("m.yaml")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    version(1).save(PATH)


def version(number, weight=None):
    g = nnc.Graph()
    w = g.parameter("w", np.full(20, weight or number, np.float32))
    counts = g.constant("counts", np.full(20, weight or number, np.int32))
    g.output(f"v{number}", g.add(cmd.mul(), [g.input("x", (20,)), w]))
    g.output("counts", counts)
    return g


def loaded():
    """The versions of the graph and of its weights."""
    g = nnc.load(PATH)
    (weight,) = {*g.parameters["w"].tolist(), *g.constants["counts"].tolist()}
    return int(next(iter(g.outputs))[1:]), weight


def before_opening_weights(monkeypatch, actions):
    """Each attempt of a load does the next of `actions`. The result lists the attempts."""
    attempts, actions, open_arrays = [], iter(actions), graph_file.open_arrays

    def delayed(path):
        attempts.append(path)
        next(actions, lambda: None)()
        return open_arrays(path)

    monkeypatch.setattr(graph_file, "open_arrays", delayed)
    return attempts


def after_rename(monkeypatch, number, action):
    renames, replace = itertools.count(), Path.replace

    def watched(source, target):
        replace(source, target)
        if next(renames) == number:
            action()

    monkeypatch.setattr(Path, "replace", watched)


def saving(*graphs):
    return lambda: [graph.save(PATH) for graph in graphs]


def test_a_load_starts_again_for_each_save_that_it_overlaps(monkeypatch):
    attempts = before_opening_weights(monkeypatch, [saving(version(n)) for n in (2, 1, 3)])
    assert (loaded(), len(attempts)) == ((3, 3), 4)


def test_new_weights_for_the_same_graph_need_no_second_attempt(monkeypatch):
    attempts = before_opening_weights(monkeypatch, itertools.repeat(saving(version(1, weight=7))))
    assert (loaded(), len(attempts)) == ((1, 7), 1)


def test_the_same_text_coming_back_does_not_vouch_for_the_weights_between(monkeypatch):
    before_opening_weights(monkeypatch, [saving(version(2))])
    is_same_file, saves = files.is_same_file, iter([saving(version(1))])

    def late(file, path):
        if path == PATH:
            next(saves, lambda: None)()
        return is_same_file(file, path)

    monkeypatch.setattr(files, "is_same_file", late)
    assert loaded() == (1, 1)


@pytest.mark.parametrize("rename", range(3))
def test_a_load_between_the_renames_of_a_save(monkeypatch, rename):
    seen = []
    after_rename(monkeypatch, rename, lambda: seen.append(loaded()))
    version(2).save(PATH)
    assert seen == [(2, 2)]


def test_a_load_outlasts_the_interim_name_of_the_weights(monkeypatch):
    PATH.write_text(PATH.read_text().replace("m.safetensors", "m.0123456789ab.safetensors"))
    attempts = before_opening_weights(monkeypatch, [saving(version(2))])
    assert (loaded(), len(attempts)) == ((2, 2), 2)


def test_a_save_after_the_weights_are_open_changes_nothing(monkeypatch):
    declare = WeightLoader.declare
    monkeypatch.setattr(WeightLoader, "declare", lambda *a: (version(2).save(PATH), declare(*a)))
    assert loaded() == (1, 1)


def test_a_load_that_never_gets_a_whole_pair_says_so(monkeypatch):
    monkeypatch.setattr(graph_file, "_MAX_ATTEMPTS", 3)
    before_opening_weights(monkeypatch, (saving(version(n)) for n in itertools.count(2)))
    with pytest.raises(nnc.FileError, match=r"^m.yaml: it was replaced 3 times"):
        loaded()


def test_an_undisturbed_load_parses_once_and_hashes_nothing(monkeypatch):
    texts, parse = [], document.parse
    monkeypatch.setattr(document, "parse", lambda *a: (texts.append(a), parse(*a))[1])
    monkeypatch.setattr(graph_file, "digest", lambda text: pytest.fail("the load hashed"))
    assert (loaded(), len(texts)) == ((1, 1), 1)


def test_a_graph_may_be_edited_and_its_weights_replaced():
    PATH.write_text(PATH.read_text().replace("v1", "v5"))
    assert loaded() == (5, 1)
    version(2).save("other.yaml")
    shutil.copy("other.safetensors", "m.safetensors")
    assert loaded() == (5, 2)
    save_file({"w": np.full(20, 3, "f4"), "counts": np.full(20, 3, "i4")}, "m.safetensors")
    assert loaded() == (5, 3)


@pytest.mark.parametrize("rename", range(3))
def test_a_second_save_waits_for_its_turn(monkeypatch, rename):
    second, is_waiting = threading.Thread(target=saving(version(3))), threading.Event()
    try_lock = files._try_lock
    monkeypatch.setattr(files, "_try_lock", lambda file: try_lock(file) or is_waiting.set())
    monkeypatch.setattr(files, "_LOCK_ATTEMPTS", 10**6)
    after_rename(monkeypatch, rename, lambda: (second.start(), is_waiting.wait(60)))
    version(2).save(PATH)
    second.join()
    assert is_waiting.is_set()
    assert loaded() == (3, 3)
    assert sorted(os.listdir()) == ["m.safetensors", "m.yaml"]


@pytest.mark.parametrize("rename", range(3))
def test_a_save_that_gets_no_turn_still_leaves_a_pair(monkeypatch, rename):
    seen = []
    monkeypatch.setattr(files, "_LOCK_ATTEMPTS", 2)
    after_rename(monkeypatch, rename, lambda: (version(3).save(PATH), seen.append(loaded())))
    version(2).save(PATH)
    assert seen == [(3, 3)]
    assert loaded() == ((3, 3) if rename == 2 else (2, 2))


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_killed_saves_lock_file_is_no_obstacle(monkeypatch, has_locks):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    Path(".m.lock").touch()
    version(2).save(PATH)
    assert loaded() == (2, 2)
    assert sorted(os.listdir()) == ["m.safetensors", "m.yaml"]

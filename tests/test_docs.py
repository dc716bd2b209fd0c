"""The manual's examples run, and what it says about the code is true."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nnc
from nnc.cli import main
from tests.extending.conftest import _forget_registrations  # noqa: F401
from tests.manual import PAGES, ROOT, blocks_of, run_examples


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A folder outside the checkout, with the files that the pages take their reader to have."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for name, export in (("model", "bert"), ("decoder", "llama")):
        shutil.copy(ROOT / f"tests/onnx/exports/{export}-sdpa-script.onnx", f"{name}.onnx")
    ids = np.arange(2, 26).reshape(4, 6)
    np.savez("samples.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    for folder in ("train/dark", "train/light", "test/dark", "test/light"):
        (path := Path("examples/photos", folder)).mkdir(parents=True)
        Image.new("L", (16, 12), 200 * folder.endswith("light")).save(path / "1.png")


# The page on CUDA needs a device, so tests/cuda runs it. Forking beside threads warns since 3.12.
@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/cuda.md"])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.usefixtures("readers_folder")
def test_examples(page):
    run_examples(page)


@pytest.mark.parametrize(
    "markdown",
    [
        "```python\n1 / 0\n```",
        "- In a list:\n  ~~~python\n  1 / 0\n  ~~~",
        "```sh\ntrue\nnnc check absent.yaml\n```",
        "```sh\nmake absent\n```",
        "Indented:\n\n    false",
        "```yaml\nnnc: 1\nnodes: [{cmd: absent}]\noutputs: []\n```",
        "```yaml\ntrain: {freeze: absent}\n```",
        "```py\nprint()\n```",
    ],
)
@pytest.mark.usefixtures("readers_folder")
def test_a_broken_example_is_noticed(markdown, tmp_path):
    (page := tmp_path / "page.md").write_text(f"{markdown}\n")
    failures = (AssertionError, ZeroDivisionError, subprocess.CalledProcessError, nnc.Error)
    with pytest.raises(failures):
        run_examples(page)


def graph_file_of(page, folder):
    (text,) = (block.text for block in blocks_of(page) if block.language == "yaml")
    (folder / "g.yaml").write_text(text)
    return folder / "g.yaml"


def test_pytorch_maps_to_names_that_exist():
    page = (ROOT / "docs/pytorch.md").read_text("utf-8")
    ours = " ".join(row.split(" | ")[1] for row in page.splitlines() if row.startswith("| `"))
    owners = {"nnc": nnc, "cmd": nnc.cmd, "x": nnc.Tensor, "net": nnc.nn.Module}
    for owner, name in re.findall(r"\b(nnc|cmd|x|net)\.(\w+)", ours):
        assert hasattr(owners[owner], name), f"{owner}.{name}"


def test_a_file_with_a_computed_size(tmp_path):
    path = graph_file_of("docs/data-dependent-shapes.md", tmp_path)
    assert nnc.load(path)([1.0, 3, 2], 2).tolist() == [3, 2]


def test_the_graph_file_with_control_flow_runs(tmp_path):
    path = graph_file_of("docs/control-flow.md", tmp_path)
    assert main(["check", str(path)]) == 0
    y, every = nnc.load(path)(40, [2, 3])
    assert (y.item(), every.tolist()) == (30, [80, 240])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in (ROOT / name for name in PAGES):
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_the_architecture_page_follows_a_real_graph(tmp_path):
    plan = nnc.load(graph_file_of("docs/architecture.md", tmp_path)).compile()
    executable = plan.schedule_for({"batch": 8})
    (part,) = executable.program.parts
    assert (len(part.subprogram.steps), executable.arena_bytes) == (1, 0)
    assert [each.symbol.name for each in executable.constants if each.pack] == ["w"]


def test_the_architecture_pages_name_real_files():
    tops = ("nnc", "commands", "backends", "native", "tests")
    files = [path.as_posix() for top in tops for path in (ROOT / top).rglob("*")]
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/architecture*.md"))
    for name in re.findall(r"`(\w+/[\w/.]+?)/?`", pages):
        assert any(file.endswith(f"/{name}") for file in files), name

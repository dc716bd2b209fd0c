"""The manual's examples run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import nnc
from nnc.cli import main

ROOT = Path(__file__).parents[1]


def run_examples(page):
    exec(compile("\n".join(blocks_of(page, "python")), page, "exec"), {})


def blocks_of(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert found
    return found


PAGES = ["tensors", "running-commands", "graphs", "sessions", "mpi", "inspecting", "input-files"]
PAGES += ["gradients", "functions", "control-flow", "data-dependent-shapes"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    run_examples(page)


@pytest.mark.parametrize("page", ["tutorial", "layers", "pytorch", "onnx-export"])
def test_examples_that_write_files(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    run_examples(f"docs/{page}.md")
    for line in re.findall(r"^    nnc (.*)", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.M):
        assert main(shlex.split(line)) == 0


def test_fine_tuning_examples(tmp_path, monkeypatch):
    """The page's command line downloads weights, so only its Python runs here."""
    monkeypatch.chdir(tmp_path)
    run_examples("docs/fine-tuning.md")


def test_pytorch_maps_to_names_that_exist():
    page = (ROOT / "docs/pytorch.md").read_text("utf-8")
    ours = " ".join(row.split(" | ")[1] for row in page.splitlines() if row.startswith("| `"))
    owners = {"nnc": nnc, "cmd": nnc.cmd, "x": nnc.Tensor, "net": nnc.nn.Module}
    for owner, name in re.findall(r"\b(nnc|cmd|x|net)\.(\w+)", ours):
        assert hasattr(owners[owner], name), f"{owner}.{name}"


def test_command_lines(tmp_path, monkeypatch):
    """The pages share a folder, so the second to train the digits only resumes."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for page in ("command-line", "training", "inspecting"):
        for line in "".join(blocks_of(f"docs/{page}.md", "sh")).splitlines():
            if not line.endswith(".svg") or shutil.which("dot"):
                assert main(shlex.split(line)[1:]) == 0, line


def test_inputs_from_files(tmp_path):
    for text in blocks_of("docs/input-files.md", "yaml"):
        (tmp_path / "g.yaml").write_text(f"nnc: 1\n{text}outputs: []")
        assert nnc.load(tmp_path / "g.yaml").preprocessing


def test_a_file_with_a_computed_size(tmp_path):
    (text,) = blocks_of("docs/data-dependent-shapes.md", "yaml")
    (tmp_path / "g.yaml").write_text(text)
    assert nnc.load(tmp_path / "g.yaml")([1.0, 3, 2], 2).tolist() == [3, 2]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_the_architecture_page_follows_a_real_graph(tmp_path):
    (text,) = blocks_of("docs/architecture.md", "yaml")
    (tmp_path / "g.yaml").write_text(text)
    executable = nnc.load(tmp_path / "g.yaml").compile().schedule_for({"batch": 8})
    (part,) = executable.program.parts
    assert (len(part.subprogram.steps), executable.arena_bytes) == (1, 0)
    assert [each.symbol.name for each in executable.constants if each.pack] == ["w"]


def test_the_architecture_page_names_real_files():
    tops = ("nnc", "commands", "backends", "native", "tests")
    files = [path.as_posix() for top in tops for path in (ROOT / top).rglob("*")]
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    for name in re.findall(r"`(\w+/[\w/.]+?)/?`", page):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_the_graph_file_with_control_flow_runs(tmp_path):
    (text,) = blocks_of("docs/control-flow.md", "yaml")
    (tmp_path / "g.yaml").write_text(text)
    assert main(["check", str(tmp_path / "g.yaml")]) == 0
    y, every = nnc.load(tmp_path / "g.yaml")(40, [2, 3])
    assert (y.item(), every.tolist()) == (30, [80, 240])

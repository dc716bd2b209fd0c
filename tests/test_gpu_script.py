"""The verdicts, logs and time limit of `.ci/gpu`, with a stand-in for Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.promises.process import PATIENCE_SECONDS

ROOT = Path(__file__).parents[1]
PYTHON = """#!/usr/bin/env bash
case "$*" in
setup.py*) eval "$BUILD" ;;
*"-m pytest"*)
    echo "plugins off: $PYTEST_DISABLE_PLUGIN_AUTOLOAD${PYTEST_ADDOPTS:-}"
    eval "$TESTS" ;;
*benchmarks.gpu*) eval "$BENCHMARK" ;;
esac
"""
FAILS = "echo '[gw0] [ 50%] FAILED tests/test_x.py::test_x'"


@pytest.fixture
def check(tmp_path):
    """Runs a copy of the script. Its keywords are environment variables."""
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    python = tmp_path / "python"
    python.write_text(PYTHON)
    python.chmod(0o755)

    def run(*parts, **variables):
        settings = {"PYTHON": str(python), "OUT": str(tmp_path / "the logs"), "SANITIZERS": ""}
        finished = subprocess.run(
            [tmp_path / ".ci/gpu", *parts],
            env=os.environ | settings | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        logs = {path.stem: path.read_text() for path in tmp_path.glob("the logs/*.log")}
        return finished.returncode, finished.stdout + finished.stderr, logs

    return run


def test_every_part_runs_in_order_and_keeps_a_log(check):
    status, printed, logs = check(PYTEST_ADDOPTS="--foreign")
    parts = [line.split(":")[0] for line in printed.split("== summary\n")[1].splitlines()]
    assert (status, parts) == (0, ["conformance", "commands", "graphs", "speed", "large"])
    assert set(logs) == set(parts)
    assert "plugins off: 1\n" in logs["commands"]


@pytest.mark.parametrize(
    ("variables", "status", "verdict"),
    [
        ({"TESTS": f"{FAILS}; exit 1"}, 1, "commands: WRONG RESULT"),
        ({"TESTS": "kill -SEGV $$"}, 1, "commands: WRONG RESULT"),
        ({"TESTS": f"{FAILS}; exit 2", "BENCHMARK": "exit 3"}, 1, "speed: MISSED A SPEED TARGET"),
        ({"BENCHMARK": "exit 1"}, 1, "speed: WRONG RESULT"),
        ({"BENCHMARK": "exit 3"}, 3, "speed: MISSED A SPEED TARGET"),
        ({"TESTS": "echo ERROR tests/test_x.py; exit 1"}, 2, "commands: COULD NOT RUN"),
    ],
)
def test_verdicts(variables, status, verdict, check):
    found, printed, logs = check("commands", "speed", **variables)
    assert (found, set(logs)) == (status, {"commands", "speed"})
    assert verdict in printed
    assert verdict in logs[verdict.split(":")[0]]


@pytest.mark.parametrize(("before", "status"), [("true", 4), (FAILS, 1)])
def test_a_part_that_hangs_is_ended(before, status, check):
    found, _, logs = check("commands", TESTS=f"{before}; exec sleep 1000", PART_SECONDS="3")
    assert found == status
    assert "plugins off" in logs["commands"]


def test_a_failed_build_ends_the_run(check):
    status, printed, logs = check(BUILD="echo no compiler; exit 1")
    assert (status, list(logs)) == (2, ["conformance"])
    assert "no compiler" in printed


def test_bad_arguments_are_refused_before_any_work(check):
    status, printed, logs = check("commands", "sped")
    assert (status, logs) == (2, {})
    assert "there is no part 'sped'" in printed
    assert check(PART_SECONDS="600")[::2] == (2, {})


def test_the_benchmark_tells_wrong_from_slow_and_goes_on(monkeypatch):
    pytest.importorskip("torch")
    from benchmarks import gpu, harness

    ran = []
    monkeypatch.setattr(harness, "_round", lambda contender: [1.0])
    monkeypatch.setattr(harness, "PAUSE_SECONDS", 0)

    def family(*answers_and_targets):
        def cases():
            for answer, target in answers_and_targets:
                ran.append(answer)
                yield harness.Case("case", lambda a=answer: a, {"peer": lambda: 1}, target=target)

        return cases

    assert gpu.run([family((1, 1))]) == 0
    assert gpu.run([family((1, 2)), family((1, 1))]) == gpu.SLOW
    assert gpu.run([family((5, 1), (1, 2)), family((7, 1))]) == gpu.WRONG
    assert ran[-3:] == [5, 1, 7]

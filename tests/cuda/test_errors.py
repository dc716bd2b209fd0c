"""Anything missing or wrong raises an `nnc.Error` that says what to do. The GPU stays usable."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.cuda.process import attempt, emulated_only, printed
from tests.promises.test_exit import ENDINGS, LIVE_OBJECTS
from tests.targets import CUDA

USE_AND_DIAGNOSE = """
    import contextlib, io
    import nnc.cli
    from nnc.backends.cuda import installation
    {change}
    try:
        ones = nnc.tensor(np.ones((3, 3), "f"), device="cuda")
        cmd.gemm()(ones, ones)
    except nnc.DeviceError as error:
        with contextlib.redirect_stdout(io.StringIO()) as info:
            nnc.cli.main(["info"])
        assert str(error) in info.getvalue(), info.getvalue()
        print(error, nnc.devices())
"""


@emulated_only
@pytest.mark.parametrize(
    ("change", "environment", "parts"),
    [
        ("installation.DRIVER = 'libnone.so'", {}, ["no NVIDIA driver", "580", "['cpu']"]),
        ("", {"EMULATED_DRIVER": "12040"}, ["too old: it runs CUDA 12.4", "580", "['cpu']"]),
        ("", {"EMULATED_DEVICES": "0"}, ["sees no GPU", "CUDA_VISIBLE_DEVICES", "['cpu']"]),
        ("installation.cublas_path = lambda: 'libnone.so'", {}, ["cuBLAS 13", "`cuda` extra"]),
    ],
)
def test_missing_parts_are_named_alike_by_errors_and_by_info(change, environment, parts):
    message = printed(USE_AND_DIAGNOSE.format(change=change), **environment)
    assert all(part in message for part in parts), message


def test_use_after_fork():
    message = printed("""
        import os, sys
        x, stream = nnc.zeros(4, device="cuda"), nnc.Stream()
        cmd.relu()(x)
        if os.fork() == 0:
            uses = [lambda: cmd.relu()(x), lambda: x.to("cpu"), lambda: nnc.zeros(4).to("cuda")]
            for use in [*uses, stream.synchronize]:
                try:
                    use()
                except nnc.DeviceError as error:
                    print(error)
            print(cmd.relu()(nnc.full(1, 2.0)).item(), flush=True)
            os._exit(0)
        os.wait()
        print(cmd.relu()(x).tolist())
    """).splitlines()
    assert ["after fork" in line and "spawn" in line for line in message[:4]] == [True] * 4
    assert message[4:] == ["2.0", "[0.0, 0.0, 0.0, 0.0]"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_printed_at_exit(ending):
    finished = attempt(f"device = 'cuda'{LIVE_OBJECTS}{ending}")
    assert (finished.returncode, finished.stderr) == (0, "")


def test_out_of_memory():
    with pytest.raises(nnc.OutOfMemoryError, match="bytes on cuda:0"):
        nnc.empty(2**45, device="cuda:0")
    assert cmd.relu()(CUDA.tensor([-1.0, 1.0])).tolist() == [0, 1]


def test_nothing_changes_device_unasked():
    here, there = nnc.zeros(4), nnc.zeros(4, device="cuda:0")
    with pytest.raises(nnc.DeviceError, match=r"add: .* found a on cuda:0, b on cpu"):
        cmd.add()(there, here)
    with pytest.raises(nnc.DeviceError, match="x on cuda:0, y on cpu"):
        nnc.cmd_exec(cmd.relu(), [there], [np.zeros(4, "f")])
    with pytest.raises(nnc.DeviceError, match="'cuda' needs operands on cuda, found cpu"):
        cmd.relu()(here, backend="cuda")
    with pytest.raises(nnc.DeviceError, match="needs operands on cpu, found cuda:0"):
        cmd.relu()(there, backend="reference")
    with pytest.raises(nnc.DeviceError, match=r"to\('cpu'\)"):
        np.asarray(there)
    graph = nnc.Graph()
    graph.output("y", graph.add(cmd.relu(), [graph.input("x", (4,))]))
    with pytest.raises(nnc.DeviceError, match="'x' is on cuda:0, but the plan is on cpu"):
        graph.compile().run({"x": there})


@pytest.mark.parametrize("name", ["cuda:999", "cuda:-1", "cuda:", "gpu", "CUDA:0", 0])
def test_devices_that_are_not_there(name):
    with pytest.raises(nnc.DeviceError):
        nnc.zeros(1, device=name)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_bad_index_leaves_the_output_and_the_context_alone(streamed):
    x, y = CUDA.tensor(np.eye(3, dtype="f")), nnc.full((2, 3), 7, device="cuda:0")
    stream = nnc.Stream() if streamed else None
    with pytest.raises(nnc.BoundsError, match=r"index_select: .* \[-3, 3\), found 3"):
        nnc.cmd_exec(cmd.index_select(), [x, CUDA.tensor([0, 3])], [y], stream=stream)
    assert y.tolist() == [[7] * 3] * 2
    nnc.cmd_exec(cmd.index_select(), [x, CUDA.tensor([0, -1])], [y], stream=stream)
    assert y.tolist() == [[1, 0, 0], [0, 0, 1]]

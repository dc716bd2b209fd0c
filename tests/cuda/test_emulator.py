"""Mutation tests of the emulator: it must catch faults planted in the real sources."""

import pytest

from tests.cuda import emulation
from tests.cuda.process import attempt, emulated_only

pytestmark = emulated_only

CHECK = """
    from tests.commands import placement, trial
    from tests.targets import CUDA

    for each in trial.small_trials({operation!r}) + trial.edge_trials({operation!r})[:40]:
        placement.check_on_views(each, CUDA, "dense", "permuted")
"""
FAULTS = {
    "a missing barrier after writing": (
        ("reduce.cu", "__syncthreads(); // all have written", ""),
        ("reduce_sum", "is wrong in"),
    ),
    "a missing barrier after reading": (
        ("reduce.cu", "__syncthreads(); // all have read", ""),
        ("reduce_sum", "is wrong in"),
    ),
    "swapped leading dimensions": (
        ("gemm.cu", "g.a.leading", "g.b.leading"),
        ("gemm", "INVALID_VALUE|leave their allocation|is wrong in"),
    ),
    "a misaligned wide load": (
        ("gather.cu", "places % 16 == 0", "gather->run_bytes % 16 == 0"),
        ("index_select", "misaligned address"),
    ),
    "a thread that leaves before a barrier": (
        ("transpose.cu", "real values[TURNS];", "real values[TURNS]; if (lane >= rows) continue;"),
        ("data_transfer", "left while the others wait"),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_caught(name):
    fault, (operation, symptoms) = FAULTS[name]
    assert attempt(CHECK.format(operation=operation)).returncode == 0
    finished = attempt(CHECK.format(operation=operation), library=emulation.build(fault))
    assert finished.returncode != 0
    assert any(symptom in finished.stderr for symptom in symptoms.split("|")), finished.stderr


@pytest.mark.parametrize(
    ("address", "symptom"),
    [
        ("nnc.zeros(4).address", "a kernel was given the host address"),
        ("nnc.zeros(4, device='cuda:1').address", "was given memory of device 1"),
        ("nnc.zeros(3, device='cuda:0').address", "heap-buffer-overflow"),
    ],
)
def test_foreign_memory_is_caught(address, symptom):
    finished = attempt(f"""
        forged = nnc.Tensor.borrow({address}, nnc.zeros(4).layout, "cuda:0", None, True)
        cmd.relu()(forged)
    """)
    assert symptom in finished.stderr

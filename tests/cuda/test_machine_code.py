"""What nvcc makes of the main kernels when it optimises them for sm_80. This needs no GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from nnc.backends.cuda import compiler, installation
from nnc.native import sources
from tests.cuda.process import emulated_only
from tests.cuda.test_toolchain import root_with

pytestmark = emulated_only
# Each file, its compute type, and whether its kernels write 16-bit floats in vectors.
UNITS = {
    Path(__file__).with_name("main_kernels.cu"): ("F32", True),
    **{
        sources.ROOT / f"cuda/{name}.cu": ("F32", True)
        for name in ("attention_rows", "fusion", "multi_tensor", "rows")
    },
    **{sources.ROOT / f"cuda/{name}.cu": ("F32", False) for name in ("decode", "gemv")},
    **{sources.ROOT / f"cuda/{name}.cu": ("F64", False) for name in ("batch_norm", "reduce")},
}


def run(*command):
    # CI's flags turn the optimiser off.
    names = ("LD_PRELOAD", "NVCC_APPEND_FLAGS")
    environment = {key: value for key, value in os.environ.items() if key not in names}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout + finished.stderr


@pytest.mark.parametrize("source", UNITS, ids=lambda path: path.stem)
def test_nothing_spills_and_conversions_are_in_hardware(source, tmp_path):
    root_with("bin/nvcc")
    (real, writes_pairs), cubin = UNITS[source], tmp_path / "kernels.cubin"
    flags = (*compiler.FLAGS, f"-I{sources.ROOT}", f"-DNNC_REAL_{real}", "-arch=sm_80")
    report = run(installation.nvcc(), *flags, "-Xptxas", "-v", "-cubin", source, "-o", cubin)
    spills = re.findall(r"properties for (\S+)\s+.*?(\d+) bytes spill stores", report)
    assert spills
    assert [name for name, nbytes in spills if int(nbytes)] == []

    code = run(root_with("bin/nvdisasm") / "bin/nvdisasm", "--print-code", cubin)
    assert "HADD2.F32" in code  # widens float16
    assert re.search(r"F2FP?\.BF16", code)
    # The conversions in software subtract 112 from the exponent, or add it.
    assert not re.search(r"\b-?0x(38000000|c8000fff|37fff001)\b", code)
    if real == "F32":
        assert re.search(r"LDG\.E\.(64|128)", code)
    if writes_pairs:
        assert "F2FP.BF16.PACK_AB" in code
        assert "F2FP.PACK_AB" in code

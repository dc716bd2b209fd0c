"""The microkernels for processor features, with a stand-in for an instruction that is missing."""

import os
import platform
import subprocess

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cpu import backend_for
from nnc.backends.cpu.library import Library, available_features, chosen_isa
from nnc.backends.libraries import SharedLibrary
from nnc.core.dtypes import DType
from nnc.native import sources
from tests.graph import test_integer_products as integers
from tests.graph.helpers import noise
from tests.graph.quantized import assert_agrees, forget_lowerings, kernels_of
from tests.promises.process import run_python

ISA_FLAGS = {"avx2": ["-mavx2", "-mfma", "-mf16c"], "avx512": ["-march=skylake-avx512"]}
ADD_PAIRS = """
#define add_pairs(sum, a, b) \\
    ((sum) + ((vec)((a) << 16))[0] * (vec)((b) << 16) \\
           + ((vec)((a) >> 16 << 16))[0] * (vec)((b) >> 16 << 16))
"""


def assembly(source, isa, *flags):
    command = ["cc", "-std=gnu11", "-O1", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-I."]
    command += [f"-DNNC_ISA={isa}", "-DNNC_REAL_F32", *ISA_FLAGS.get(isa, []), *flags]
    command += ["-S", "-o", "-", f"cpu/{source}.c"]
    return subprocess.check_output(command, cwd=sources.ROOT, text=True)


def loaded(text, folder, isa):
    command = ["cc", "-shared", "-x", "assembler", "-o", folder / "stand_in.so", "-"]
    subprocess.run(command, input=text, text=True, check=True)
    return SharedLibrary(folder / "stand_in.so", isa)


@pytest.fixture(autouse=True)
def no_lowering_outlives_a_stand_in():
    forget_lowerings()
    yield
    forget_lowerings()


@pytest.fixture(scope="module")
def bfloat16_microkernels(tmp_path_factory):
    if (backend := backend_for()).multiplies_bfloat16:
        return Library(backend.isa, backend.features).dot_microkernels(16)
    if "QEMU_CPU" in os.environ:
        pytest.skip("the host's compiler cannot build a stand-in for an emulated processor")
    folder = tmp_path_factory.mktemp("bfloat16")
    (folder / "stand_in.h").write_text(ADD_PAIRS)
    text = assembly("bfloat16_microkernel", chosen_isa(), "-include", folder / "stand_in.h")
    return loaded(text, folder, chosen_isa()).symbol("bfloat16_microkernels", DType.FLOAT32)


@pytest.fixture
def multiplies_bfloat16(bfloat16_microkernels, monkeypatch):
    monkeypatch.setattr(Library, "multiplies_bfloat16", True)
    monkeypatch.setattr(Library, "dot_microkernels", lambda self, bits: bfloat16_microkernels)


def rounded(g, x):
    narrow = g.add(cmd.datatype_conversion("bfloat16"), [x])
    return g.add(cmd.datatype_conversion("float32"), [narrow])


@pytest.mark.usefixtures("multiplies_bfloat16")
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("a", "b", "transposes"),
    [
        ((1, 1), (1, 1), (False, False)),
        ((2, 15, 1101), (83, 1101), (False, True)),
        ((37, 8), (37, 130), (True, False)),
        ((3, 2, 64), (3, 64, 40), (False, False)),
        ((9,), (9,), (False, False)),
    ],
)
def test_bfloat16_tiles(a, b, transposes, is_constant, monkeypatch):
    g, feed, kernels = nnc.Graph(), {"a": noise(*a)}, kernels_of(monkeypatch)
    feed["a"].flat[1:2] = np.nan if len(a) > 1 else 1
    if not is_constant:
        feed["b"] = noise(*b)
    right = g.parameter("b", noise(*b)) if is_constant else g.input("b", b)
    y = g.add(cmd.gemm(*transposes), [rounded(g, g.input("a", a)), rounded(g, right)])
    g.output(
        "y",
        g.add(
            cmd.relu(), [y + g.constant("bias", noise(*y.shape[-1:]) if y.ndim else np.float32(1))]
        ),
    )
    assert_agrees(g, "cpu", feed)
    assert "dots" in kernels


@pytest.mark.usefixtures("multiplies_bfloat16")
def test_a_float32_operand_is_not_rounded(monkeypatch):
    g, kernels = nnc.Graph(), kernels_of(monkeypatch)
    g.output("y", g.input("a", (7, 64)) @ rounded(g, g.parameter("b", noise(64, 70))))
    assert_agrees(g, "cpu", {"a": noise(7, 64)})
    assert "dots" not in kernels


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx512vnni" not in available_features("avx512"),
    reason="the stand-in for AVX-VNNI is AVX-512's encoding of the same instruction",
)
def test_avx_vnni(tmp_path, monkeypatch):
    text = assembly("integer_microkernel", "avx2", "-mavxvnni", "-DNNC_FEATURE=avxvnni")
    assert "{vex} vpdpbusd" in text
    library = loaded(text.replace("{vex}", "{evex}"), tmp_path, "avx2")

    def microkernels(self, bits):
        return library.symbol(f"int{bits}_microkernels_avxvnni", DType.FLOAT32)

    monkeypatch.setattr(Library, "dot_microkernels", microkernels)
    backend, rng = "cpu:avx2", np.random.default_rng(0)
    integers.test_sums_are_exact_at_the_extreme_codes(("uint8", "int8"), backend, rng, monkeypatch)
    integers.test_4_bit_sums_are_exact_at_the_extreme_codes(backend)
    integers.test_every_edge_of_a_tile(backend, rng)


@pytest.mark.parametrize("cap", ["baseline", "avx2"])
def test_a_cap_leaves_out_every_feature(cap):
    printed = run_python(f"""
        import os
        os.environ["NNC_ISA"] = "{cap}"
        from nnc.backends import cpu
        cpu.available_features = lambda isa: ("avxvnni",)
        print(cpu.backend_for().features)
    """)
    assert printed.strip() == "()"

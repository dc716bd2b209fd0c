"""The real nvcc and the real cuBLAS, neither of which needs a GPU for this."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nnc
from nnc.backends.cuda import compiler, installation
from nnc.native import ffi, sources
from tests.cuda import emulation
from tests.cuda.process import emulated_only


def outside_emulation(*arguments, **environment):
    names = ("LD_PRELOAD", emulation.VARIABLE)
    inherited = {key: value for key, value in os.environ.items() if key not in names}
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    printed, complaints = process.communicate()
    assert process.returncode == 0, complaints
    return printed.strip(), complaints


def root_with(relative):
    found = next((root for root in installation.roots() if (root / relative).exists()), None)
    if found is None and not os.environ.get("CI"):
        pytest.skip(f"no {relative}: install nnc's `cuda` extra")
    assert found, f"no {relative}"
    return found


@emulated_only  # with a GPU, every other test has compiled it
def test_concurrent_builds_for_sm_80_and_sm_90_compile_once(tmp_path):
    root_with("bin/nvcc")
    flags = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -Werror all-warnings"
    options = {"NNC_CACHE_DIR": str(tmp_path), "NVCC_APPEND_FLAGS": flags}
    command = ("-m", "nnc", "cuda", "build", "--arch", "80", "90")
    results = list(map(output_of, [outside_emulation(*command, **options) for _ in range(2)]))
    (library,) = {printed for printed, _ in results}
    assert sum("compiling CUDA kernels for sm_80, sm_90" in said for _, said in results) == 1
    assert {path.name for path in tmp_path.iterdir()} == {Path(library).name, "build.lock"}

    # The real runtime is linked in, exports what Python looks for, and without a GPU says so.
    printed, _ = output_of(
        outside_emulation(
            "-c",
            """if True:
        import nnc
        from nnc.backends.cuda import compiler, installation, runtime
        from nnc.native import ffi
        assert compiler.cached([86, 90]) and not compiler.cached([75])
        runtime.architectures = lambda: {90}
        idle = [ffi.callback(f"int({kind})", lambda _: 0) for kind in ("void **", "void *")]
        installation.contexts = lambda: ffi.new("nnc_cuda_contexts *", idle)
        for name in ("formula_copy_f32", "reducer_sum_f64", "scatter_f64", "gemm"):
            runtime.library().find("nnc_" + name)
        try:
            runtime.check(runtime.api().synchronize(99))
        except nnc.DeviceError as error:
            print(error)
    """,
            NNC_CACHE_DIR=str(tmp_path),
        )
    )
    assert printed.startswith("CUDA reports cudaError")


def test_cublas_declarations_match_the_header():
    # pip has a package for each of these, and PyTorch installs only the first two.
    headers = ("cublas_v2.h", "cuda_runtime_api.h", "crt/host_defines.h")
    folders = [f"-isystem{root_with(f'include/{header}') / 'include'}" for header in headers]
    types = {
        "blas_status": "cublasStatus_t",
        "blas_math": "cublasMath_t",
        "blas_operation": "cublasOperation_t",
        "blas_data": "cudaDataType",
        "blas_compute": "cublasComputeType_t",
        "blas_algorithm": "cublasGemmAlgo_t",
    }
    constants = [
        name for name in dir(nnc.native.lib) if name.startswith(("NNC_CUBLAS_", "NNC_CUDA_R_"))
    ]
    functions = [name for name, _ in ffi.typeof("nnc_cublas").fields]
    text = "\n".join(
        [
            "#include <cublas_v2.h>",
            "#define NNC_CUBLAS_TYPES",
            *(f"typedef {theirs} {ours};" for ours, theirs in types.items()),
            *(f'_Static_assert(sizeof({ours}) == sizeof(int), "");' for ours in types),
            '#include "cuda/cublas.h"',
            *(f'_Static_assert((int){name} == (int){name[4:]}, "{name}");' for name in constants),
            f"nnc_cublas table = {{{', '.join(f'.{name} = {name}' for name in functions)}}};",
        ]
    )

    def complaints(source):
        flags = ("-fsyntax-only", "-Wall", "-Werror", f"-I{sources.ROOT}", *folders)
        command = ["gcc", *flags, "-x", "c", "-"]
        plain = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        return subprocess.run(
            command, input=source, capture_output=True, text=True, env=plain
        ).stderr

    assert len(constants) >= 12
    assert complaints(text) == ""
    assert "incompatible" in complaints(text.replace("= cublasGemmEx_64", "= cublasGemmEx"))


def test_every_cublas_function_resolves_in_the_real_library():
    root_with("include/cublas_v2.h")
    code = """if True:
        from nnc.backends.cuda import installation
        from nnc.native import ffi
        print(ffi.string(installation.cublas().cublasGetStatusName(7)).decode())
    """
    assert output_of(outside_emulation("-c", code))[0] == "CUBLAS_STATUS_INVALID_VALUE"


def fake_nvcc(folder, script):
    path = folder / "bin" / "nvcc"
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            None,
            "nvcc 13 must compile nnc's kernels, but was not found: install nnc with its `cuda`",
        ),
        ("echo release 11.8,", "nvcc is release 11.8"),
        ('[ "$1" = --version ] && echo release 13.0, || { echo no g++; exit 1; }', "no g++"),
    ],
)
def test_a_missing_or_failing_nvcc_is_explained(script, message, tmp_path):
    if script:
        fake_nvcc(tmp_path, script)
    code = f"""if True:
        import pathlib, sys, nnc.cli
        from nnc.backends.cuda import installation
        installation.roots = lambda: [pathlib.Path({str(tmp_path)!r})]
        print(nnc.cli.main(["cuda", "build", "--arch", "90"]))
    """
    status, said = output_of(outside_emulation("-c", code, NNC_CACHE_DIR=str(tmp_path / "cache")))
    assert status == "1"
    assert message in said
    assert not list(tmp_path.glob("cache/*.so"))


def test_the_cache_follows_the_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("NNC_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{compiler._stem()}-sm90.so").touch()
    assert compiler.cached([90])
    monkeypatch.setattr(sources, "checksum", lambda paths: 1)
    assert not compiler.cached([90])

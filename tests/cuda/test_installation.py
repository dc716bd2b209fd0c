"""Which cuBLAS is loaded, among stand-ins with the real sonames and dependencies."""

import os
import subprocess
from pathlib import Path

import pytest

from nnc.backends.cuda.installation import CUBLAS, CUBLAS_LT
from nnc.native import ffi
from tests.cuda.test_toolchain import output_of, outside_emulation

# Each function answers with the releases of its own library and of the cuBLASLt that it reaches.
CODE = """if True:
    import ctypes, pathlib, sys, nnc
    from nnc.backends.cuda import installation
    from nnc.native import ffi

    roots, loaded = (argument.split() for argument in sys.argv[1:])
    installation.roots = lambda: map(pathlib.Path, roots)
    for path in loaded:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    try:
        print(installation.cublas().cublasDestroy_v2(ffi.NULL))
    except nnc.DeviceError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Whole installations called 1 and 2, the halves of others, and links to half of each."""
    folder = tmp_path_factory.mktemp("installations")
    plain = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}

    def build(path, text, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", *flags]
        subprocess.run([*command, "-o", path], input=text, text=True, check=True, env=plain)

    for release, name in enumerate(["1", "2", "no-lt", "only-lt"], 1):
        lib = folder / name / ("lib64" if name == "2" else "lib")
        build(lib / CUBLAS_LT, f"int lt(void) {{ return {release}; }}")
        functions = "".join(
            f"int {function}(void) {{ return {10 * release} + lt(); }}"
            for function, _ in ffi.typeof("nnc_cublas").fields
        )
        linking = (f"-L{lib}", f"-l:{CUBLAS_LT}", "-Wl,--enable-new-dtags,-rpath,$ORIGIN")
        build(lib / CUBLAS, f"int lt(void); {functions}", *linking)
    (folder / "no-lt/lib" / CUBLAS_LT).unlink()
    (folder / "only-lt/lib" / CUBLAS).unlink()
    (folder / "links/lib").mkdir(parents=True)
    for target in (Path("1/lib", CUBLAS), Path("2/lib64", CUBLAS_LT)):
        (folder / "links/lib" / target.name).symlink_to(Path("../..", target))
    return folder


@pytest.mark.parametrize(
    ("roots", "loaded", "library_path", "expected"),
    [
        ("1 2", "", "", "11"),
        ("2 1", "", "", "22"),
        ("1", "", "2/lib64", "11"),
        ("", "", "no-lt/lib 2/lib64", "22"),
        ("no-lt only-lt 2", "", "1/lib", "22"),
        ("links", "", "", "22"),
        ("1", f"2/lib64/{CUBLAS}", "", "22"),
        ("1", f"2/lib64/{CUBLAS_LT}", "1/lib", "22"),
        ("1", f"1/lib/{CUBLAS}", "2/lib64", "22"),  # another library has mixed them already
        ("1", f"only-lt/lib/{CUBLAS_LT}", "", f"only-lt/lib/{CUBLAS_LT}, but no {CUBLAS} lies"),
    ],
)
def test_cublas_and_cublaslt_are_of_one_installation(roots, loaded, library_path, expected, folder):
    def within(names, separator=" "):
        return separator.join(str(folder / name) for name in names.split())

    search = {"LD_LIBRARY_PATH": within(library_path, ":")}
    printed, _ = output_of(outside_emulation("-c", CODE, within(roots), within(loaded), **search))
    assert printed == expected or (not expected.isdecimal() and expected in printed)

"""Builds the extension in another way, in a copy of the checkout, and tests its kernels there."""

import argparse
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests.builds import emulated_arm, macos, sanitizers

ROOT = Path(__file__).parents[2]
COPIED = [
    "nnc",
    "commands",
    "backends",
    "native",
    "tests",
    "setup.py",
    "pyproject.toml",
    "README.md",
]
QUANTIZED = [
    f"tests/graph/test_{name}.py"
    for name in ("quantized_weights", "integer_products", "processor_features")
]
KERNELS = ["tests/commands", "tests/conformance", "tests/promises/test_threads.py", *QUANTIZED]
# Emulation is ten times slower, so the edges are tested for one command of each kind of kernel.
PRODUCTS = ["gemm", "convolution"]
OTHER_KERNELS = [
    *("gemm.backward", "scaled_dot_product_attention", "scaled_dot_product_attention.backward"),
    *("gemm_integer", "convolution_integer", "recurrent", "max_pool", "softmax", "reduce_sum"),
    *("add", "transpose", "datatype_conversion"),
]
TILE_EDGES = {
    "test_nodes.py::test_packed_weights_at_tile_edges": PRODUCTS,
    "test_values.py::test_tile_edges": [*PRODUCTS, *OTHER_KERNELS],
    "test_values.py::test_tile_edges_of_other_dtypes": ["gemm"],
}
EMULATED = ["tests/conformance", *QUANTIZED] + [
    f"tests/commands/{test}[{operation}-cpu:baseline]"
    for test, operations in TILE_EDGES.items()
    for operation in operations
]
WATCHED = "-Og -g1 -include tests/builds/watched.h"


class Build(NamedTuple):
    compiler: str
    flags: str = ""
    sanitizer: str | None = None
    options: tuple[str, ...] = ()
    linker: str | None = None


BUILDS = {
    "sanitized": Build(
        "gcc",
        f"{WATCHED} -fsanitize=address,undefined -fno-sanitize-recover=all"
        # Bad pointers are left to AddressSanitizer, which halves the time of the build.
        " -fno-sanitize=null,object-size,pointer-overflow -fno-sanitize-address-use-after-scope",
        "asan",
        ("-p", "tests.builds.exact_memory"),
    ),
    "races": Build("gcc", f"{WATCHED} -fsanitize=thread", "tsan"),
    "clang": Build("clang"),
    # Nothing runs this build, so optimising it would only cost minutes.
    "macos": Build(macos.COMPILER, "-O0", linker=macos.LINKER),
}


def copy_checkout(tree):
    shutil.rmtree(tree, ignore_errors=True)
    left_out = shutil.ignore_patterns("*.so", "__pycache__")
    for name in COPIED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tree / name, symlinks=True, ignore=left_out)
        else:
            shutil.copy(ROOT / name, tree)


def compile_extension(build, tree):
    settings = {
        "CC": build.compiler,
        "CFLAGS": f"-Werror {build.flags}",
        "NNC_BUILD_DIR": str(tree.with_name("objects")),
    }
    if build.linker:
        settings["LDSHARED"] = build.linker
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tree, env=os.environ | settings, check=True)


def take_extension_from_wheel(machine, tree):
    subprocess.run([ROOT / ".ci/wheels", tree / "dist", machine], check=True)
    (wheel,) = tree.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extract("nnc/_native.abi3.so", tree)


def run_tests(name, tree, arguments):
    search_path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if not any(argument.startswith("tests/") for argument in arguments):
        arguments = [*(EMULATED if name == "aarch64" else KERNELS), *arguments]
    # pytest must not capture a sanitizer's report, which would be lost when the process dies.
    pytest = ["-m", "pytest", "--capture=sys", "-k", "not reference"]
    if name == "aarch64":
        return emulated_arm.run_on_each_processor([*pytest, *arguments], tree, environment)
    build, python = BUILDS[name], [sys.executable]
    if build.sanitizer:
        environment |= sanitizers.environment(build.sanitizer)
        python = [*sanitizers.steady_addresses(), *python]
    command = [*python, *pytest, "-n", "auto", *build.options, *arguments]
    return subprocess.call(command, cwd=tree, env=environment)


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.builds", description=__doc__, epilog="Other arguments go to pytest."
    )
    parser.add_argument("name", choices=[*BUILDS, "aarch64"])
    parser.add_argument("--build-only", action="store_true")
    chosen, arguments = parser.parse_known_args()
    tree = ROOT / "build" / chosen.name / "checkout"
    copy_checkout(tree)
    if chosen.name == "aarch64":
        take_extension_from_wheel(chosen.name, tree)
    else:
        compile_extension(BUILDS[chosen.name], tree)
    if chosen.name == "macos":
        print("The extension compiles and links for arm64 macOS. It has not been run.")
        return 0
    return 0 if chosen.build_only else run_tests(chosen.name, tree, arguments)


sys.exit(main())

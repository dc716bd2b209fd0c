"""Builds the extension in another way, in a copy of the checkout, and tests its kernels there."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.builds import emulated_arm, sanitizers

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
WATCHED = "-Og -g1 -include tests/builds/watched.h"


class Build(NamedTuple):
    compiler: str
    flags: str = ""
    sanitizer: str | None = None
    options: tuple[str, ...] = ()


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
    "aarch64": Build("aarch64-linux-gnu-gcc"),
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
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tree, env=os.environ | settings, check=True)


def run_tests(name, tree, arguments):
    search_path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    build, python, settings = BUILDS[name], [sys.executable], {"PYTHONPATH": search_path}
    if name == "aarch64":
        python = [emulated_arm.python(tree.parent)]
    if build.sanitizer:
        settings |= sanitizers.environment(build.sanitizer)
        python = [*sanitizers.steady_addresses(), *python]
    chosen = any(argument.startswith("tests/") for argument in arguments)
    # pytest must not capture a sanitizer's report, which would be lost when the process dies.
    options = ["--capture=sys", "-k", "not reference", *build.options]

    def run(tests, **more):
        command = [*python, "-m", "pytest", *options, *tests, *arguments]
        return subprocess.call(command, cwd=tree, env=os.environ | settings | more)

    status = run([] if chosen else KERNELS)
    if name == "aarch64" and not chosen:
        # The first processor has no dot products, and this one has those of bytes and bfloat16.
        status = status or run(QUANTIZED, QEMU_CPU="max,sve=off,pauth=off")
    return status


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.builds", description=__doc__, epilog="Other arguments go to pytest."
    )
    parser.add_argument("name", choices=BUILDS)
    parser.add_argument("--build-only", action="store_true")
    chosen, arguments = parser.parse_known_args()
    tree = ROOT / "build" / chosen.name / "checkout"
    copy_checkout(tree)
    compile_extension(BUILDS[chosen.name], tree)
    return 0 if chosen.build_only else run_tests(chosen.name, tree, arguments)


sys.exit(main())

"""Debian's Python for AArch64 under qemu-user, unpacked into a folder and not installed."""

import compileall
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

DEBIAN_PACKAGES = ["python3", "libstdc++6"]
WHEELS = ["cffi", "ml_dtypes", "numpy", "pytest", "pytest-xdist", "pyyaml", "safetensors", "tqdm"]
LAUNCHER = """#!/bin/sh
export PYTHONPATH="$PYTHONPATH":{folder}/wheels
exec qemu-aarch64 -L {folder}/root -0 "$0" {folder}/root/usr/bin/python3 "$@"
"""
# Each processor, by qemu's name for it, and the features that nnc must find there. Emulating SVE
# and pointer authentication would only cost time.
PROCESSORS = {"cortex-a72": (), "max,sve=off,pauth=off": ("dotprod", "bf16")}
FEATURES = "from nnc.backends import cpu; print(cpu.backend_for().features)"


def run_on_each_processor(arguments, tree, environment):
    """Runs Python with `arguments` on all the processors at once, and returns the worst status."""
    launcher = python(tree.parent)
    compileall.compile_dir(tree, quiet=2)

    def run(processor):
        settings = {"cwd": tree, "env": environment | {"QEMU_CPU": processor}, "text": True}
        found = subprocess.check_output([launcher, "-c", FEATURES], **settings).strip()
        assert found == str(PROCESSORS[processor]), f"{processor} has the features {found}"
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([launcher, *arguments], **output, **settings)
        print(f"== {processor}, with the features {found}\n{done.stdout}", flush=True)
        return abs(done.returncode)

    with ThreadPoolExecutor(len(PROCESSORS)) as threads:
        return max(threads.map(run, PROCESSORS))


def python(folder):
    """Returns a launch script. It becomes sys.executable, so child processes are emulated too."""
    launcher = folder / "root/usr/bin/emulated-python"
    if not launcher.exists():
        unpack_debian(folder / "apt", folder / "root")
        install_wheels(folder / "wheels", (folder / "root/usr/bin/python3").resolve().name)
        # Python compiles several times faster here than under emulation.
        for modules in (*folder.glob("root/usr/lib/python3.*"), folder / "wheels"):
            compileall.compile_dir(modules, rx=re.compile("numpy/.*/tests/"), quiet=2)
        launcher.write_text(LAUNCHER.format(folder=shlex.quote(str(folder))))
        launcher.chmod(0o755)
    return str(launcher)


def unpack_debian(state, root):
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    download = ["install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES]
    subprocess.run([*apt, *download], check=True)
    for package in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def install_wheels(target, interpreter):
    options = [f"--target={target}", f"--python-version={interpreter.removeprefix('python')}"]
    options += [f"--platform=manylinux{glibc}_aarch64" for glibc in ("_2_28", "2014")]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    subprocess.run([*install, "--no-compile", *options, *WHEELS], check=True)

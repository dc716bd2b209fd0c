"""Debian's Python for AArch64 under qemu-user, unpacked into a folder and not installed."""

import shlex
import subprocess
import sys

DEBIAN_PACKAGES = ["python3", "libstdc++6"]
WHEELS = ["cffi", "ml_dtypes", "numpy", "pytest", "pytest-xdist", "pyyaml", "safetensors", "tqdm"]
LAUNCHER = """#!/bin/sh
export PYTHONPATH="$PYTHONPATH":{folder}/wheels
export QEMU_CPU="${{QEMU_CPU:-cortex-a72}}"
exec qemu-aarch64 -L {folder}/root -0 "$0" {folder}/root/usr/bin/python3 "$@"
"""


def python(folder):
    """Returns a launch script. It becomes sys.executable, so child processes are emulated too."""
    launcher = folder / "root/usr/bin/emulated-python"
    if not launcher.exists():
        unpack_debian(folder / "apt", folder / "root")
        install_wheels(folder / "wheels", (folder / "root/usr/bin/python3").resolve().name)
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

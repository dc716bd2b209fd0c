"""The environment and launcher for a process that runs sanitized code."""

import shutil
import subprocess

OPTIONS = {
    "asan": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
    "tsan": "halt_on_error=1:allocator_may_return_null=1:die_after_fork=0",
}


def environment(sanitizer):
    """Lets Python, which was built without `sanitizer`, load a library that was built with it."""
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in (sanitizer, "stdc++")
    )
    return {
        "LD_PRELOAD": " ".join(libraries),
        f"{sanitizer.upper()}_OPTIONS": OPTIONS[sanitizer],
        # ThreadSanitizer cannot see how the threads of NumPy and PyTorch wait for each other.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def steady_addresses():
    """A command prefix that turns off address randomisation, which can break ThreadSanitizer."""
    prefix = ["setarch", "-R"]
    works = shutil.which("setarch") and not subprocess.call([*prefix, "true"])
    return prefix if works else []

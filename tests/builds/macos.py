"""A compiler and a linker for arm64 macOS, from the ziglang package, which has its C headers."""

import shlex
import sys
import sysconfig
from pathlib import Path

ZIG = [sys.executable, "-m", "ziglang"]
LIBRARY = Path(sysconfig.get_path("purelib"), "ziglang/lib")
HEADERS = [f"-isystem{LIBRARY / name}" for name in ("include", "libc/include/any-darwin-any")]

# `zig cc` has its own names for processors. `zig clang` takes the flags that Apple's clang would.
COMPILER = shlex.join([*ZIG, "clang", "--target=arm64-apple-macos11", "-nostdinc", *HEADERS])
LINKER = shlex.join(
    [*ZIG, "cc", "-target", "aarch64-macos", "-shared", "-undefined", "dynamic_lookup"]
)

"""`python -m tests.cuda [pytest's options]` tests the CUDA backend under host emulation."""

import os
import sys

from tests.builds import sanitizers
from tests.cuda import emulation

environment = os.environ | sanitizers.environment("asan") | {emulation.VARIABLE: emulation.build()}
os.execve(
    sys.executable,
    [sys.executable, "-m", "pytest", "--cuda", "--capture=sys", *sys.argv[1:]],
    environment,
)

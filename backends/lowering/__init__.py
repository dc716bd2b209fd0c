"""Every command in terms of a few primitives. A native backend supplies only those.

Each module enters its lowerings in `backend.lowerings`, which imports it when one is asked for.
"""

from nnc.backends.lowering.backend import NativeBackend

__all__ = ["NativeBackend"]

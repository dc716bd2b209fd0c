"""Lowers every command to a few primitives, which are all that a native backend must supply.

The modules mirror commands/: the lowerings of family F are in the module or package F. That is
imported when one of them is first needed, and registers them in `registry.lowerings`. `primitives`
defines what they emit, `backend` finds them, and `common` holds shared helpers.
"""

from nnc.backends.lowering.backend import NativeBackend

__all__ = ["NativeBackend"]

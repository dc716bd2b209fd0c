"""Transforms of Python functions: gradients by a tape, and compilation by tracing."""

"""A function for each ONNX operator, in one module for each family."""

from nnc.formats.onnx.operators import (  # noqa: F401
    arranging,
    convolution,
    elementwise,
    indexing,
    matrix,
    normalization,
    pooling,
    reduction,
    sources,
)

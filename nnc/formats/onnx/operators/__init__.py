"""A function for each ONNX operator, in one module for each family."""

from nnc.formats.onnx.operators import (  # noqa: F401
    activations,
    arranging,
    attention,
    convolution,
    einsum,
    elementwise,
    indexing,
    losses,
    matrix,
    normalization,
    padding,
    pooling,
    reduction,
    resampling,
    sources,
)

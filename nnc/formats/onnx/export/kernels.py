"""The dtypes for which ONNX Runtime has CPU kernels. A model with another one would not load."""

from __future__ import annotations

from nnc.core.dtypes import EVERY_DTYPE, INDICES, INTEGERS, DType

_USUAL = (DType.FLOAT32, DType.FLOAT64, *INDICES)
_KERNELS = {
    name: dtypes
    for dtypes, names in (
        (
            EVERY_DTYPE,
            """Concat Gather GatherElements GatherND Identity Reshape Shape Slice Squeeze Transpose
            Unsqueeze""",
        ),
        (
            (DType.FLOAT32,),
            """Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cosh Det Elu Erf GRU
            GridSample HardSigmoid HardSwish LRN LSTM LeakyRelu MaxRoiPool NonMaxSuppression PRelu
            RNN Resize Sinh Softplus Tan InstanceNormalization""",
        ),
        (INTEGERS, "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor"),
        ((DType.BOOL,), "And Not Or Xor"),
        ((*_USUAL, DType.BOOL, DType.INT8, DType.UINT8), "Expand Pad Tile"),
        ((*_USUAL, DType.UINT64), "Div Mod"),
    )
    for name in names.split()
}
# The positions of the inputs that have the dtype of the data, for operators that have others too.
_DATA = {
    "Where": (1, 2),
    "Pad": (0, 2),
    **dict.fromkeys(("ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (0, 1, 2, 3, 5, 6, 7)),
    **dict.fromkeys(("NonMaxSuppression", "RoiAlign"), (0, 1)),
    **dict.fromkeys(
        """CumSum DFT Dropout Expand Gather GatherElements GatherND Reshape Resize Slice Squeeze
        Tile TopK Trilu Unsqueeze""".split(),  # noqa: SIM905
        (0,),
    ),
}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
RESULT_DTYPES = {
    **dict.fromkeys((*_COMPARISONS, "Equal", "IsInf", "IsNaN"), DType.BOOL),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "Shape"), DType.INT64),
}
"""The operators whose result does not have the dtype of their data."""
ORDERING = (*_COMPARISONS, "ArgMax", "ArgMin", "Max", "Min", "ReduceMax", "ReduceMin", "TopK")
"""The operators that would take the largest uint64 numbers for negative, if simply cast."""


def is_data(operator: str, position: int) -> bool:
    return position in _DATA.get(operator, (0,) if operator.startswith("Reduce") else (position,))


def kernel_dtype(operator: str, dtype: DType) -> DType:
    """The dtype in which `operator` runs on data of `dtype`."""
    if dtype in _KERNELS.get(operator, _USUAL):
        return dtype
    if dtype.is_float:
        return DType.FLOAT32
    return DType.INT32 if dtype.itemsize < 4 else DType.INT64

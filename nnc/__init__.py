"""A tensor command executor and static graph runtime."""

import pkgutil
from typing import TYPE_CHECKING

# In a checkout, `commands`, `backends` and `native` lie beside this folder rather than in it.
__path__ = pkgutil.extend_path(__path__, __name__)

from nnc import cmd, schedules
from nnc.backends.distributed import rank, rank_count
from nnc.backends.generator import seed as seed
from nnc.backends.streams import Signal, Stream
from nnc.backends.threads import get_num_threads, set_num_threads
from nnc.commands.framework.base import Command
from nnc.commands.framework.registry import command
from nnc.core import lazy
from nnc.core.creation import from_dlpack, from_numpy, tensor
from nnc.core.deferred import Deferred
from nnc.core.devices import devices, release_memory
from nnc.core.dtypes import DType
from nnc.core.errors import (
    BoundsError,
    DeviceError,
    DTypeError,
    Error,
    FileError,
    GraphError,
    OperandError,
    OutOfMemoryError,
    ParameterError,
    RankError,
    ShapeError,
)
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec


def _module_of_methods(name: str) -> object:
    """A module that is named without its package lies in nnc.expressions."""
    return lazy.import_module(f"nnc.{name}" if "." in name else f"nnc.expressions.{name}")


Deferred.import_module = _module_of_methods

# These are imported on first use, which keeps start-up short.
_DEFERRED = {
    "DivergenceError": "nnc.training",
    "Graph": "nnc.graph.graph",
    "Optimizer": "nnc.nn.optimizer",
    "Plan": "nnc.graph.plan",
    "Recipe": "nnc.training",
    "Session": "nnc.graph.session",
    "Symbol": "nnc.ir.symbols",
    "Trainer": "nnc.graph.trainer",
    "case": "nnc.transforms.control_flow",
    "compile": "nnc.transforms.compilation",
    "cond": "nnc.transforms.control_flow",
    "describe": "nnc.inspection.description",
    "find_nan": "nnc.inspection.nans",
    "grad": "nnc.transforms.gradients",
    "initialize": "nnc.ir.initializers",
    "load": "nnc.graph.loading",
    "load_lora": "nnc.graph.adapters",
    "load_recipe": "nnc.training",
    "load_weights": "nnc.formats.weights",
    "lora": "nnc.graph.adapters",
    "merge_lora": "nnc.graph.adapters",
    "profile": "nnc.inspection.profiling",
    "read_input": "nnc.graph.loading",
    "save_lora": "nnc.graph.adapters",
    "save_weights": "nnc.formats.weights",
    "scan": "nnc.transforms.control_flow",
    "schema": "nnc.inspection.schemas",
    "subgraph": "nnc.graph.subgraphs",
    "quantize": "nnc.quantization.quantizer",
    "train": "nnc.training",
    "value_and_grad": "nnc.transforms.gradients",
    "while_loop": "nnc.transforms.control_flow",
}
# These stay out of `__all__`, so that `from nnc import *` hides no `sum` or `exp`. Only `empty`,
# `full` and `zeros` are in it, as they were released.
_FUNCTIONS = """
    abs absolute acos acosh add all any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    argmax argmin argsort argwhere asin asinh astype atan atan2 atanh bitwise_and bitwise_invert
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor broadcast_to ceil clip
    compress concat concatenate cos cosh count_nonzero cumprod cumsum cumulative_prod cumulative_sum
    detach dimension divide dot einsum empty empty_like equal erf exp expand_dims expm1 eye
    flatnonzero flatten flip floor floor_divide fmod full full_like greater greater_equal invert
    isfinite isinf isnan left_shift less less_equal linspace log log10 log1p log2 log_softmax
    logcumsumexp logical_and logical_not logical_or logical_xor logsumexp matmul matrix_transpose
    max maximum mean min minimum mod moveaxis multiply negative nms nonzero not_equal one_hot ones
    ones_like outer pad permute_dims positive pow power prod ravel reciprocal remainder repeat
    reshape right_shift roll round sigmoid sign sin sinh softmax sort split sqrt square squeeze
    stack std subtract sum swapaxes take take_along_axis tan tanh tensordot tile top_k transpose
    tril triu trunc unique unique_all unique_counts unique_inverse unique_values unstack var vecdot
    where zeros zeros_like
"""
_DEFERRED |= dict.fromkeys(_FUNCTIONS.split(), "nnc.expressions.functions")
_SUBMODULES = ("formats", "graph", "linalg", "nn", "onnx_backend", "random", "training")

if TYPE_CHECKING:
    from nnc import linalg as linalg
    from nnc import nn
    from nnc import random as random
    from nnc.expressions.creation import empty, full, zeros
    from nnc.expressions.functions import *  # noqa: F403
    from nnc.formats.weights import load_weights, save_weights
    from nnc.graph.adapters import load_lora, lora, merge_lora, save_lora
    from nnc.graph.graph import Graph
    from nnc.graph.loading import load, read_input
    from nnc.graph.plan import Plan
    from nnc.graph.session import Session
    from nnc.graph.subgraphs import subgraph
    from nnc.graph.trainer import Trainer
    from nnc.inspection.description import describe
    from nnc.inspection.nans import find_nan
    from nnc.inspection.profiling import profile
    from nnc.inspection.schemas import schema
    from nnc.ir.initializers import initialize
    from nnc.ir.symbols import Symbol
    from nnc.nn.optimizer import Optimizer
    from nnc.quantization.quantizer import quantize
    from nnc.training import DivergenceError, Recipe, load_recipe, train
    from nnc.transforms.compilation import compile as compile  # noqa: A004
    from nnc.transforms.control_flow import case, cond, scan, while_loop
    from nnc.transforms.gradients import grad, value_and_grad
else:

    def __getattr__(name):
        if name in _SUBMODULES:
            return lazy.import_module(f"nnc.{name}")
        if name not in _DEFERRED:
            raise _missing(name)
        value = globals()[name] = getattr(lazy.import_module(_DEFERRED[name]), name)
        return value

    def _missing(name):
        from nnc.core.advice import missing_from_nnc

        commands = [each for each in vars(cmd) if not each.startswith("_")]
        return missing_from_nnc(name, [*__all__, *_DEFERRED, *_SUBMODULES, "seed"], commands)

    def __dir__():
        return {*globals(), *_DEFERRED, *_SUBMODULES}


__version__ = "0.2.0"

__all__ = [
    "BoundsError",
    "Command",
    "DType",
    "DTypeError",
    "DeviceError",
    "DivergenceError",
    "Error",
    "FileError",
    "Graph",
    "GraphError",
    "OperandError",
    "Optimizer",
    "OutOfMemoryError",
    "ParameterError",
    "Plan",
    "RankError",
    "Recipe",
    "Session",
    "ShapeError",
    "Signal",
    "Stream",
    "Symbol",
    "Tensor",
    "Trainer",
    "case",
    "cmd",
    "cmd_exec",
    "command",
    "cond",
    "describe",
    "devices",
    "empty",
    "find_nan",
    "from_dlpack",
    "from_numpy",
    "full",
    "get_num_threads",
    "grad",
    "initialize",
    "load",
    "load_lora",
    "load_recipe",
    "load_weights",
    "lora",
    "merge_lora",
    "nn",
    "profile",
    "quantize",
    "rank",
    "rank_count",
    "read_input",
    "release_memory",
    "save_lora",
    "save_weights",
    "scan",
    "schedules",
    "schema",
    "set_num_threads",
    "subgraph",
    "tensor",
    "train",
    "value_and_grad",
    "while_loop",
    "zeros",
]

"""Activation functions. Each is one element-wise formula, and so is its gradient."""

from nnc import cmd
from nnc.backends.lowering.common.maps import gradient_formulas, map_formula, map_gradient_formula
from nnc.backends.lowering.registry import lowerings

_UNARY = (
    *(cmd.relu, cmd.leaky_relu, cmd.sigmoid, cmd.tanh, cmd.swish, cmd.gelu),
    *(cmd.hard_sigmoid, cmd.hard_swish, cmd.elu, cmd.softplus, cmd.mish),
)

lowerings.forward(*_UNARY, cmd.prelu)(map_formula)
lowerings.backward(*_UNARY)(map_gradient_formula)
lowerings.backward(cmd.prelu)(
    gradient_formulas(dx=("prelu_gradient", "x", "slope"), dslope=("slope_gradient", "x"))
)

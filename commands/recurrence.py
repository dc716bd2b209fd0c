"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import (
    Flag,
    between,
    finite,
    integer,
    list_of,
    margin,
    one_of,
    optional,
    positive,
)
from nnc.commands.framework.registry import register
from nnc.core.dtypes import INDICES, DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["lstm", "recurrent"]

T = TypeVar("T")
_MOST_LAYERS = 1024
# The default alpha and beta of each activation, as far as it takes them.
ACTIVATIONS: Mapping[str, tuple[float, ...]] = {
    **dict.fromkeys(("sigmoid", "tanh", "relu", "softsign", "softplus"), ()),
    "leaky_relu": (0.01,),
    "thresholded_relu": (1,),
    "elu": (1,),
    "hard_sigmoid": (0.2, 0.5),
    "affine": (1, 0),
    "scaled_tanh": (1, 1),
}
DEFAULT_ACTIVATIONS = {
    "lstm": ("sigmoid", "tanh", "tanh"),
    "gru": ("sigmoid", "tanh"),
    "rnn": ("tanh",),
}
_GATES = {
    "pytorch": {"lstm": "ifgo", "gru": "rzn", "rnn": "h"},
    "onnx": {"lstm": "iofg", "gru": "zrn", "rnn": "h"},
}
_CELL_OF_PARAMETER = {
    **dict.fromkeys(("proj_size", "peepholes", "input_forget"), "lstm"),
    "linear_before_reset": "gru",
}


class CellWeights(NamedTuple, Generic[T]):
    """The weights of one layer in one direction, or their gradients."""

    w_ih: T
    w_hh: T
    b_ih: T | None = None
    b_hh: T | None = None
    w_hr: T | None = None
    w_ch: T | None = None


class Activation(NamedTuple):
    name: str
    alpha: float = 0
    beta: float = 0


@register
class recurrent(Forward):
    """One layer of LSTM, GRU or plain RNN cells, with the options of PyTorch and of ONNX.

    With `D` directions, hidden size `H` and `P = proj_size or H`, `x` is `[T, B, I]` and `y`
    `[T, B, D·P]`, or both have `B` first. `h0` and `hn` are `[D, B, P]`. Only an LSTM has `c0` and
    `cn`, which are `[D, B, H]`. Absent states are zeros.

    For `G` gates, each direction takes `w_ih [G·H, I]` and `w_hh [G·H, P]`, then `b_ih` and
    `b_hh [G·H]` if `bias`, `w_hr [P, H]` if `proj_size`, and `w_ch [3H]` if `peepholes`. PyTorch's
    `gate_order` is i, f, g, o for an LSTM and r, z, n for a GRU. ONNX's is i, o, f, g and z, r, n.
    The peepholes have the order of their gates.

    `lengths [B]`, each 0 to `T`, ends a sequence early: past its end `x` is not read, `y` is zero
    and the states stay as they are. The reverse direction starts from its last step.

    `activations` has one name for the gates, one for the candidate and one for an LSTM's output,
    or a single name for an RNN. Besides `sigmoid` and `tanh`, which are the defaults, there are
    `relu`, `softsign` and `softplus`. `leaky_relu`, `thresholded_relu` and `elu` take the next of
    `alphas`, and `hard_sigmoid`, `affine` and `scaled_tanh` also the next of `betas`. `clip` bounds
    the gates and the candidate before they are activated. `input_forget` makes the forget gate
    `1 - i`. Without `linear_before_reset`, a GRU resets `h` before it multiplies that with `w_hh`.

    `saved [D, T, B, S]` is for the backward, and is at least float32. Each row holds the gates
    before their activations, then an LSTM's old `c` or the term on which a GRU's reset gate acts,
    and then the old `h`.
    """

    cell: Annotated[Literal["lstm", "gru", "rnn"], one_of(*DEFAULT_ACTIVATIONS)] = "lstm"
    direction: Annotated[
        Literal["forward", "reverse", "bidirectional"],
        one_of("forward", "reverse", "bidirectional"),
    ] = "forward"
    bias: Flag = True
    batch_first: Flag = False
    gate_order: Annotated[Literal["pytorch", "onnx"], one_of(*_GATES)] = "pytorch"
    proj_size: Annotated[int, margin] = 0
    peepholes: Flag = False
    input_forget: Flag = False
    linear_before_reset: Flag = True
    activations: Annotated[Sequence[str], list_of(one_of(*ACTIVATIONS))] = ()
    alphas: Annotated[Sequence[float], list_of(finite)] = ()
    betas: Annotated[Sequence[float], list_of(finite)] = ()
    clip: Annotated[float | None, optional(positive)] = None
    inputs = "x, h0?, c0?, lengths?, weights..."
    outputs = "y, hn?, cn?, saved?"
    backward_reads = "dy, dhn?, dcn?, x, lengths?, weights..., saved"
    no_gradient = "lengths, saved"
    checks_values = True

    def check_parameters(self) -> None:
        for name, cell in _CELL_OF_PARAMETER.items():
            if name in self.explicit_params and self.cell != cell:
                raise ParameterError(f"{name} needs cell={cell!r}, found {self.cell!r}", name)
        found, expected = len(self.activations), len(DEFAULT_ACTIVATIONS[self.cell])
        if found not in (0, expected):
            problem = f"activations must have {expected} names for {self.cell}, found {found}"
            raise ParameterError(problem, "activations")
        for position, name in enumerate(("alphas", "betas")):
            taken = sum(len(ACTIVATIONS[each]) > position for each in self.activations)
            if (found := len(self.params[name])) > taken:
                raise ParameterError(f"the activations take {taken} {name}, found {found}", name)

    @property
    def reverses(self) -> tuple[bool, ...]:
        """For each direction, whether it goes backwards in time."""
        both = self.direction == "bidirectional"
        return (False, True) if both else (self.direction == "reverse",)

    @property
    def gates(self) -> str:
        """A letter for each gate, in the order of the weights' rows."""
        return _GATES[self.gate_order][self.cell]

    @property
    def functions(self) -> list[Activation]:
        """The activations with their coefficients, and with all defaults filled in."""
        names = self.activations or DEFAULT_ACTIVATIONS[self.cell]
        return activations_with(names, self.alphas, self.betas)

    @property
    def is_standard(self) -> bool:
        """True if the cell is one that PyTorch has, apart from the order of its gates."""
        names = tuple(function.name for function in self.functions)
        is_extended = self.peepholes or self.input_forget or self.clip is not None
        has_usual_activations = names in (DEFAULT_ACTIVATIONS[self.cell], ("relu",))
        return has_usual_activations and self.linear_before_reset and not is_extended

    @property
    def weight_names(self) -> list[str]:
        present = (True, True, self.bias, self.bias, self.proj_size, self.peepholes)
        return [name for name, has in zip(CellWeights._fields, present, strict=True) if has]

    @property
    def variadic_count(self) -> int:
        return len(self.reverses) * len(self.weight_names)

    def cells(self, weights: Sequence[T]) -> list[CellWeights[T]]:
        """Groups the weights by direction."""
        names = self.weight_names
        return [
            CellWeights(**dict(zip(names, weights[first:], strict=False)))
            for first in range(0, len(weights), len(names))
        ]

    def weight_shapes(self, features: Any, hidden: Any) -> dict[str, Shape]:
        """The weights of one direction by name, in the order in which the command takes them."""
        rows, width = len(self.gates) * hidden, self.proj_size or hidden
        shapes: CellWeights[Shape] = CellWeights(
            (rows, features), (rows, width), (rows,), (rows,), (width, hidden), (3 * hidden,)
        )
        return {name: getattr(shapes, name) for name in self.weight_names}

    def saved_width(self, hidden: Any) -> Any:
        return (len(self.gates) + (self.cell != "rnn")) * hidden + (self.proj_size or hidden)

    def infer(
        self, x: Spec, h0: Spec | None, c0: Spec | None, lengths: Spec | None, weights: list[Spec]
    ) -> list[Spec | None]:
        if c0 and self.cell != "lstm":
            raise ShapeError(f"only an LSTM takes c0, found cell={self.cell!r}")
        y, hn, cn = _infer_stack(self, [""], x, h0, c0, lengths, weights)
        directions, batch, hidden = cn.shape
        shape = (directions, x.shape[int(self.batch_first)], batch, self.saved_width(hidden))
        saved = Spec(shape, x.dtype if x.dtype is DType.FLOAT64 else DType.FLOAT32)
        return [y, hn, cn, saved]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        if known["cn"] and self.cell != "lstm":
            raise ShapeError(f"only an LSTM gives cn, found cell={self.cell!r}")

    def count_flops(self, known: Mapping[str, Any]) -> int:
        """Counts the matrix products, as if every sequence had the full length."""
        first, second, _ = known["x"].shape
        return int(2 * first * second * sum(w.size for w in known["weights"] if w.rank == 2))

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        """Returns the spec of an absent initial state, which is zeros but still has a gradient."""
        _, hn, cn, _ = self.infer(known["x"], None, None, None, known["weights"])
        return hn if slot == "h0" else cn


@register
class lstm(Forward):
    """A stack of LSTM layers, as `torch.nn.LSTM`.

    With `D` directions, hidden size `H` and `P = proj_size or H`, `x` is `[T, B, I]` and `y`
    `[T, B, D·P]`, or both have `B` first. `h0` and `hn` are `[num_layers·D, B, P]`, and `c0` and
    `cn` `[num_layers·D, B, H]`. Absent states are zeros.

    Weights come layer by layer, forward direction first: `w_ih [4H, in]`, `w_hh [4H, P]`, then
    `b_ih` and `b_hh [4H]` if `bias`, then `w_hr [P, H]` if `proj_size`. The gates are i, f, g, o.

    `lengths [B]`, each 1 to `T`, ends a sequence early: past its end `x` is not read and `y` is
    zero, and the reverse direction starts from its last step.

    The backward repeats the forward. One `recurrent` for each layer saves the gates instead, and
    so trains faster but takes more memory.
    """

    num_layers: Annotated[int, between(1, _MOST_LAYERS, integer)] = 1
    bias: Flag = True
    batch_first: Flag = False
    bidirectional: Flag = False
    proj_size: Annotated[int, margin] = 0
    inputs = "x, h0?, c0?, lengths?, weights..."
    outputs = "y, hn?, cn?"
    backward_reads = "dy, dhn?, dcn?, x, h0?, c0?, lengths?, weights..."
    no_gradient = "lengths"
    checks_values = True

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def layer(self) -> recurrent:
        """The command of each layer."""
        direction: Any = "bidirectional" if self.bidirectional else "forward"
        return recurrent("lstm", direction, self.bias, self.batch_first, proj_size=self.proj_size)

    @property
    def variadic_count(self) -> int:
        return self.num_layers * self.layer.variadic_count

    def of_layer(self, layer: int, stacked: Any) -> Any:
        """Returns one layer's part of the weights or of a state, or None if that is absent."""
        if stacked is None:
            return None
        count = self.layer.variadic_count if isinstance(stacked, list) else self.directions
        return stacked[layer * count : (layer + 1) * count]

    def infer(
        self, x: Spec, h0: Spec | None, c0: Spec | None, lengths: Spec | None, weights: list[Spec]
    ) -> list[Spec]:
        titles = [f" of layer {layer}" for layer in range(self.num_layers)]
        return _infer_stack(self.layer, titles, x, h0, c0, lengths, weights)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return self.layer.count_flops(known)

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        """Returns the spec of an absent initial state, which is zeros but still has a gradient."""
        _, hn, cn = self.infer(known["x"], None, None, None, known["weights"])
        return hn if slot == "h0" else cn


def activations_with(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Gives each activation the next coefficients that it takes, or else its defaults."""
    left = iter(alphas), iter(betas)
    return [Activation(name, *map(next, left, ACTIVATIONS[name])) for name in names]


def _infer_stack(
    command: recurrent,
    layer_titles: Sequence[str],
    x: Spec,
    h0: Spec | None,
    c0: Spec | None,
    lengths: Spec | None,
    weights: list[Spec],
) -> list[Spec]:
    """Returns y, hn and cn of a stack of layers, each of which runs `command`."""
    dtype, cells = rules.common_dtype(x=x, h0=h0, c0=c0), command.cells(weights)
    if x.rank != 3:
        raise ShapeError(f"x must have rank 3, found {format_shape(x.shape)}")
    batch, first = x.shape[0 if command.batch_first else 1], cells[0].w_ih.shape
    gates, directions = len(command.gates), len(command.reverses)
    if len(first) != 2 or (isinstance(first[0], int) and first[0] % gates):
        raise ShapeError(
            f"w_ih{layer_titles[0]} must have shape [{gates}·H, I], found {format_shape(first)}"
        )
    hidden = first[0] // gates
    width = command.proj_size or hidden
    for index, cell in enumerate(cells):
        layer, second = divmod(index, directions)
        features = directions * width if layer else x.shape[2]
        for name, shape in command.weight_shapes(features, hidden).items():
            title = f"{'reverse ' * second}{name}{layer_titles[layer]}"
            rules.require_spec(title, getattr(cell, name), Spec(shape, dtype))

    hn, cn = (Spec((len(cells), batch, size), dtype) for size in (width, hidden))
    rules.require_shape("h0", h0, hn.shape)
    rules.require_shape("c0", c0, cn.shape)
    if lengths:
        rules.common_dtype(INDICES, lengths=lengths)
        rules.require_shape("lengths", lengths, (batch,))
    return [Spec((*x.shape[:2], directions * width), dtype), hn, cn]

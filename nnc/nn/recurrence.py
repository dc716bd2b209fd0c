"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework.parameters import between, count, flag, integer
from nnc.core.dtypes import DTypeLike
from nnc.core.errors import OperandError, ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.expressions.dispatch import apply
from nnc.nn import init
from nnc.nn.activations import dropout
from nnc.nn.arguments import check, described, new_parameter, operand, require_rank
from nnc.nn.module import Module, mode_of


class LSTM(Module):
    """A stack of LSTM layers, with dropout between them."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.input_size = check(self, "input_size", input_size, count)
        self.hidden_size = check(self, "hidden_size", hidden_size, count)
        self.num_layers = check(self, "num_layers", num_layers, count)
        self.bias = check(self, "bias", bias, flag)
        self.batch_first = check(self, "batch_first", batch_first, flag)
        self.dropout = check(self, "dropout", dropout, between(0, 1))
        self.bidirectional = check(self, "bidirectional", bidirectional, flag)
        self.proj_size = check(self, "proj_size", proj_size, between(0, hidden_size - 1, integer))
        for layer in range(num_layers):
            for name, shape in self._shapes(layer).items():
                setattr(self, name, new_parameter(shape, device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.by_fan_in(self.hidden_size, *self.parameters())

    def forward(
        self, input: Any, hx: Sequence[Any] | None = None, *, lengths: Any = None
    ) -> tuple[Any, tuple[Any, Any]]:
        """Returns `output, (h_n, c_n)`. `lengths` ends each sequence early, as packing would."""
        require_rank(self, x := operand(input), 2, 3)
        if hx is not None and not (isinstance(hx, list | tuple) and len(hx) == 2):
            raise OperandError(f"LSTM: hx must be the pair (h_0, c_0), found {type(hx).__name__}")
        states = [operand(state) for state in hx or ()]
        directions = 1 + self.bidirectional
        for state in states:
            if state.ndim != x.ndim or state.shape[0] != self.num_layers * directions:
                raise ShapeError(
                    f"LSTM: h_0 and c_0 must have {x.ndim} axes, the first of size "
                    f"{self.num_layers * directions}, found {format_shape(state.shape)}"
                )
        if x.ndim == 2:
            single = x[None] if self.batch_first else x[:, None]
            y, (h, c) = LSTM.forward(
                self, single, [s[:, None] for s in states] or None, lengths=lengths
            )
            return y[0] if self.batch_first else y[:, 0], (h[:, 0], c[:, 0])
        if not self.dropout or mode_of(self) is False:
            y, h, c = self._run(range(self.num_layers), x, states, lengths)
            return y, (h, c)
        finals = []
        for layer in range(self.num_layers):
            own = [state[layer * directions : (layer + 1) * directions] for state in states]
            source = dropout(x, self.dropout, mode_of(self)) if layer else x
            x, *final = self._run([layer], source, own, lengths)
            finals.append(final)
        h, c = (apply(cmd.concat(), *parts) for parts in zip(*finals, strict=True))
        return x, (h, c)

    def extra_repr(self) -> str:
        flags = {"bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}
        options = described(self, proj_size=0, num_layers=1, **flags)
        return ", ".join(filter(None, (f"{self.input_size}, {self.hidden_size}", options)))

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The names and shapes of a layer's parameters, in the order that the command takes."""
        gates, width = 4 * self.hidden_size, self.proj_size or self.hidden_size
        suffixes = ["", "_reverse"][: 1 + self.bidirectional]
        inputs = len(suffixes) * width if layer else self.input_size
        cell: dict[str, tuple[int, ...]] = {
            "weight_ih": (gates, inputs),
            "weight_hh": (gates, width),
        }
        if self.bias:
            cell |= {"bias_ih": (gates,), "bias_hh": (gates,)}
        if self.proj_size:
            cell["weight_hr"] = (width, self.hidden_size)
        return {f"{name}_l{layer}{end}": cell[name] for end in suffixes for name in cell}

    def _run(self, layers: Sequence[int], x: Any, states: list[Any], lengths: Any) -> Any:
        command = cmd.lstm(
            len(layers), self.bias, self.batch_first, self.bidirectional, self.proj_size
        )
        weights = [getattr(self, name) for layer in layers for name in self._shapes(layer)]
        width, directions = self.proj_size or self.hidden_size, command.directions
        leading = len(layers) * directions, x.shape[0 if self.batch_first else 1]
        shapes = (*x.shape[:2], directions * width), (*leading, width), (*leading, self.hidden_size)
        specs = [Spec(shape, x.dtype) for shape in shapes]
        return apply(command, x, *states or (None, None), lengths, *weights, out=specs)

"""Recurrent layers, and their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework.parameters import between, count, flag, integer, one_of
from nnc.core.dtypes import DTypeLike
from nnc.core.errors import OperandError, ShapeError
from nnc.core.shapes import Spec, concrete, format_shape
from nnc.expressions.dispatch import apply
from nnc.nn import init
from nnc.nn.activations import dropout
from nnc.nn.arguments import check, described, new_parameter, operand, require_rank
from nnc.nn.module import Module, mode_of

_PARAMETER_NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_hr": "weight_hr",
}
_nonlinearity = one_of("tanh", "relu")


class _Recurrent(Module):
    """What stacks of layers and single cells share. A state is a list of h and an LSTM's c."""

    _cell: Any
    nonlinearity: str  # only of a plain RNN

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = check(self, "input_size", input_size, count)
        self.hidden_size = check(self, "hidden_size", hidden_size, count)
        self.bias = check(self, "bias", bias, flag)

    def reset_parameters(self) -> None:
        init.by_fan_in(self.hidden_size, *self.parameters())

    def _command(self) -> cmd.recurrent:
        is_relu = self._cell == "rnn" and self.nonlinearity == "relu"
        return cmd.recurrent(self._cell, bias=self.bias, activations=["relu"] * is_relu)

    def _add_parameters(
        self, suffix: str, features: int, device: str | None, dtype: DTypeLike | None
    ) -> None:
        for name, shape in self._command().weight_shapes(features, self.hidden_size).items():
            setattr(
                self, _PARAMETER_NAMES[name] + suffix, new_parameter(concrete(shape), device, dtype)
            )

    def _state(self, hx: Any, x: Any, *leading: int) -> list[Any]:
        """Checks `hx`, which must have the axes of `x` and start with the `leading` sizes."""
        title, is_pair = type(self).__name__, self._cell == "lstm"
        if hx is None:
            return []
        if is_pair and not (isinstance(hx, list | tuple) and len(hx) == 2):
            raise OperandError(
                f"{title}: hx must be the pair (h_0, c_0), found {type(hx).__name__}"
            )
        if not is_pair and isinstance(hx, tuple):
            raise OperandError(f"{title}: hx must be h_0 alone, found a tuple")
        state = [operand(part) for part in (hx if is_pair else [hx])]
        for part in state:
            if part.ndim != x.ndim or part.shape[: len(leading)] != leading:
                first = "".join(f", the first of size {size}" for size in leading)
                names = "h_0 and c_0" if is_pair else "h_0"
                raise ShapeError(
                    f"{title}: {names} must have {x.ndim} axes{first}, "
                    f"found {format_shape(part.shape)}"
                )
        return state

    def _as_hx(self, state: Sequence[Any]) -> Any:
        return tuple(state) if self._cell == "lstm" else state[0]

    def _run(self, suffixes: Sequence[str], x: Any, state: Sequence[Any], lengths: Any) -> Any:
        """Returns the output and the last state of the layer whose parameters have `suffixes`."""
        command = self._command()
        names = [_PARAMETER_NAMES[name] for name in command.weight_names]
        weights = [getattr(self, name + suffix) for suffix in suffixes for name in names]
        width = command.proj_size or self.hidden_size
        leading = len(suffixes), x.shape[0 if command.batch_first else 1]
        shapes = [(*x.shape[:2], len(suffixes) * width), (*leading, width)]
        shapes += [(*leading, self.hidden_size)] * (self._cell == "lstm")
        h, c = (*state, None, None)[:2]
        specs = [Spec(shape, x.dtype) for shape in shapes]
        return apply(command, x, h, c, lengths, *weights, out=specs)[: len(specs)]

    def _described(self, **defaults: object) -> str:
        if self._cell == "rnn":
            defaults["nonlinearity"] = "tanh"
        sizes = f"{self.input_size}, {self.hidden_size}"
        return ", ".join(filter(None, (sizes, described(self, **defaults))))


class _Stack(_Recurrent):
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
        super().__init__(input_size, hidden_size, bias)
        self.num_layers = check(self, "num_layers", num_layers, count)
        self.batch_first = check(self, "batch_first", batch_first, flag)
        self.dropout = check(self, "dropout", dropout, between(0, 1))
        self.bidirectional = check(self, "bidirectional", bidirectional, flag)
        widest = hidden_size - 1 if self._cell == "lstm" else 0
        self.proj_size = check(self, "proj_size", proj_size, between(0, widest, integer))
        features = input_size
        for layer in range(num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                self._add_parameters(suffix, features, device, dtype)
            features = len(suffixes) * (proj_size or hidden_size)
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None) -> tuple[Any, Any]:
        """Returns the output and the last `hx`, which is `(h, c)` for an LSTM and else `h`.

        `lengths` ends each sequence early, as packing would.
        """
        require_rank(self, x := operand(input), 2, 3)
        state = self._state(hx, x, self.num_layers * (1 + self.bidirectional))
        if x.ndim == 3:
            y, state = self._run_layers(x, state, lengths)
            return y, self._as_hx(state)
        single = x[None] if self.batch_first else x[:, None]
        y, state = self._run_layers(single, [part[:, None] for part in state], lengths)
        return y[0] if self.batch_first else y[:, 0], self._as_hx([part[:, 0] for part in state])

    def flatten_parameters(self) -> None:
        """Does nothing, as in PyTorch without cuDNN. Models often call it in their `forward`."""

    def extra_repr(self) -> str:
        flags = {"bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}
        return self._described(proj_size=0, num_layers=1, **flags)

    def _command(self) -> cmd.recurrent:
        direction = "bidirectional" if self.bidirectional else "forward"
        options = {"batch_first": self.batch_first, "proj_size": self.proj_size}
        return super()._command().replace(direction=direction, **options)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run_layers(self, x: Any, state: list[Any], lengths: Any) -> tuple[Any, list[Any]]:
        directions, finals = 1 + self.bidirectional, []
        for layer in range(self.num_layers):
            if layer and self.dropout and mode_of(self) is not False:
                x = dropout(x, self.dropout, mode_of(self))
            own = [part[layer * directions : (layer + 1) * directions] for part in state]
            x, *final = self._run(self._suffixes(layer), x, own, lengths)
            finals.append(final)
        if len(finals) == 1:
            return x, finals[0]
        return x, [apply(cmd.concat(), *parts) for parts in zip(*finals, strict=True)]


class LSTM(_Stack):
    """A stack of LSTM layers, with dropout between them."""

    _cell = "lstm"


class GRU(_Stack):
    """A stack of GRU layers, with dropout between them."""

    _cell = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)


class RNN(_Stack):
    """A stack of Elman layers, with dropout between them."""

    _cell = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.nonlinearity = check(self, "nonlinearity", nonlinearity, _nonlinearity)
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_parameters("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None) -> Any:
        """Returns the next `hx`, which is the pair `(h, c)` for an LSTM and `h` for the others."""
        require_rank(self, x := operand(input), 1, 2)
        added, removed = (None,) * (3 - x.ndim), (0,) * (3 - x.ndim)
        _, *state = self._run([""], x[added], [part[added] for part in self._state(hx, x)], None)
        return self._as_hx([part[removed] for part in state])

    def extra_repr(self) -> str:
        return self._described(bias=True)


class LSTMCell(_Cell):
    """One step of an LSTM."""

    _cell = "lstm"


class GRUCell(_Cell):
    """One step of a GRU."""

    _cell = "gru"


class RNNCell(_Cell):
    """One step of an Elman network."""

    _cell = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.nonlinearity = check(self, "nonlinearity", nonlinearity, _nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)

"""Linear layers and embeddings."""

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.commands.framework.parameters import between, flag, integer, optional
from nnc.core.dtypes import INDICES, DTypeLike
from nnc.core.errors import DTypeError
from nnc.expressions.dispatch import apply
from nnc.expressions.promotion import promote
from nnc.nn import init
from nnc.nn.arguments import check, described, new_parameter, operand, refuse
from nnc.nn.module import Module

_PRODUCT = cmd.gemm(transpose_b=True)
_LOOK_UP = cmd.index_select()


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return apply(_PRODUCT, x, weight) if bias is None else apply(_PRODUCT, x, weight, bias)


class Linear(Module):
    """`x @ weight.T + bias`, over the last axis."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = check(self, "in_features", in_features)
        self.out_features = check(self, "out_features", out_features)
        self.weight = new_parameter((out_features, in_features), device, dtype)
        has_bias = check(self, "bias", bias, flag)
        self.bias = new_parameter((out_features,), device, dtype) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.by_fan_in(self.in_features, self.weight, self.bias)

    def forward(self, input: Any) -> Any:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{described(self, 'in_features', 'out_features')}, bias={self.bias is not None}"


class Embedding(Module):
    """The rows of `weight` at the given indices. That of `padding_idx` has no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        refuse(self, max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
        self.num_embeddings = rows = check(self, "num_embeddings", num_embeddings)
        self.embedding_dim = check(self, "embedding_dim", embedding_dim)
        row = check(self, "padding_idx", padding_idx, optional(between(-rows, rows - 1, integer)))
        self.padding_idx = None if row is None else row % rows
        self.weight = new_parameter((rows, embedding_dim), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    def forward(self, input: Any) -> Any:
        if (indices := operand(input)).dtype not in INDICES:
            raise DTypeError(
                f"Embedding: the indices must be int32 or int64, found {indices.dtype}"
            )
        rows = apply(_LOOK_UP, self.weight, indices)
        if self.padding_idx is None:
            return rows
        is_padding = apply(cmd.equal(), *promote(indices % self.num_embeddings, self.padding_idx))
        return apply(cmd.where(), is_padding[..., None], rows.detach(), rows)

    def extra_repr(self) -> str:
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return ", ".join(filter(None, (sizes, described(self, padding_idx=None))))

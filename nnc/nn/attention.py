"""Multi-head attention."""

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.commands.framework.parameters import between, count, flag
from nnc.core import dims
from nnc.core.dtypes import DType, DTypeLike
from nnc.core.errors import DTypeError, ParameterError, ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.expressions.dispatch import apply
from nnc.expressions.promotion import convert
from nnc.nn import init
from nnc.nn.activations import dropout
from nnc.nn.arguments import check, described, new_parameter, operand, refuse, require_rank, reshape
from nnc.nn.linear import Linear, linear
from nnc.nn.module import Module, mode_of


class MultiheadAttention(Module):
    """Attention in `num_heads` heads, between linear projections of its inputs and its output."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        refuse(self, add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        self.embed_dim = check(self, "embed_dim", embed_dim, count)
        self.num_heads = check(self, "num_heads", num_heads, count)
        if embed_dim % num_heads:
            problem = f"{num_heads=} must divide {embed_dim=}"
            raise ParameterError(f"MultiheadAttention: {problem}", "num_heads")
        self.head_dim = embed_dim // num_heads
        self.dropout = check(self, "dropout", dropout, between(0, 1))
        self.kdim = embed_dim if kdim is None else check(self, "kdim", kdim, count)
        self.vdim = embed_dim if vdim is None else check(self, "vdim", vdim, count)
        self.batch_first = check(self, "batch_first", batch_first, flag)

        def weight(rows: int, columns: int, is_present: bool) -> Any:
            if not is_present:
                return None
            return init.xavier_uniform_(new_parameter((rows, columns), device, dtype))

        is_joint = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = weight(3 * embed_dim, embed_dim, is_joint)
        self.q_proj_weight = weight(embed_dim, embed_dim, not is_joint)
        self.k_proj_weight = weight(embed_dim, self.kdim, not is_joint)
        self.v_proj_weight = weight(embed_dim, self.vdim, not is_joint)
        has_bias = check(self, "bias", bias, flag)
        self.in_proj_bias = new_parameter((3 * embed_dim,), device, dtype) if has_bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """Returns the output and the attention weights, or None in their place.

        A bool mask hides the keys where it is true, and a float mask is added to the scores.
        `is_causal` needs no `attn_mask`. Flash attention runs if there is neither `need_weights`
        nor dropout.
        """
        q, k, v = self._heads(query, key, value)
        is_single = operand(query).ndim == 2
        mask = self._mask(attn_mask, key_padding_mask, q, k, is_single)
        is_causal, mode = is_causal and attn_mask is None, mode_of(self)
        if need_weights or (self.dropout and mode is not False):
            scores = (q * self.head_dim**-0.5) @ k.mT
            if mask is not None:
                scores = scores + mask
            if is_causal:
                hidden = apply(cmd.set(float("-inf")), out=Spec(scores.shape[2:], q.dtype), like=q)
                scores = scores + apply(cmd.trilu(k=1), hidden)
            weights = dropout(apply(cmd.softmax(), scores), self.dropout, mode)
            y = weights @ v
        else:
            y = apply(cmd.scaled_dot_product_attention(is_causal=is_causal), q, k, v, mask)
        y = y.permute((0, 2, 1, 3) if self.batch_first or is_single else (2, 0, 1, 3))
        y = self.out_proj(reshape(y, *y.shape[is_single:2], self.embed_dim))
        if not need_weights:
            return y, None
        if average_attn_weights:
            weights = apply(cmd.reduce_mean(1, keepdims=False), weights)
        return y, weights[0] if is_single else weights

    def extra_repr(self) -> str:
        return described(self, "embed_dim", "num_heads", dropout=0, batch_first=False)

    def _heads(self, query: Any, key: Any, value: Any) -> list[Any]:
        """Projects the inputs, and views each as [batch, heads, length, features]."""
        inputs, width, bias = (
            [*map(operand, (query, key, value))],
            self.embed_dim,
            self.in_proj_bias,
        )
        require_rank(self, inputs[0], 2, 3)
        for x in inputs[1:]:
            require_rank(self, x, inputs[0].ndim)
        split = self.num_heads, self.head_dim
        if query is key is value and self.in_proj_weight is not None:
            joint = self._batched(linear(inputs[0], self.in_proj_weight, bias))
            joint = reshape(joint, *joint.shape[:2], 3, *split)
            joint = joint.permute((2, 0, 3, 1, 4) if self.batch_first else (2, 1, 3, 0, 4))
            return [joint[0], joint[1], joint[2]]
        parts = [slice(start, start + width) for start in range(0, 3 * width, width)]
        weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        if self.in_proj_weight is not None:
            weights = [self.in_proj_weight[part] for part in parts]
        biases = [None if bias is None else bias[part] for part in parts]
        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        projected = map(self._batched, map(linear, inputs, weights, biases))
        return [reshape(x, *x.shape[:2], *split).permute(order) for x in projected]

    def _batched(self, x: Any) -> Any:
        return x if x.ndim == 3 else x[None] if self.batch_first else x[:, None]

    def _mask(self, attn_mask: Any, padding: Any, q: Any, k: Any, is_single: bool) -> Any:
        """Adds the masks up to one that broadcasts to the scores, or returns None."""
        (batch, heads, queries, _), keys, masks = q.shape, k.shape[2], []
        if attn_mask is not None:
            is_shared = (mask := operand(attn_mask)).ndim == 2
            expected = (queries, keys) if is_shared else (batch * heads, queries, keys)
            mask = _additive("attn_mask", mask, expected, q.dtype)
            masks.append(mask if is_shared else reshape(mask, -1, heads, *mask.shape[1:]))
        if padding is not None:
            mask = _additive(
                "key_padding_mask", operand(padding), (batch, keys)[is_single:], q.dtype
            )
            masks.append(mask[..., None, None, :])
        return masks[0] + masks[1] if masks[1:] else masks[0] if masks else None


def _additive(name: str, mask: Any, shape: tuple[Any, ...], dtype: DType) -> Any:
    if mask.ndim != len(shape) or any(map(dims.differ, mask.shape, shape)):
        raise ShapeError(
            f"MultiheadAttention: {name} must have shape {format_shape(shape)}, "
            f"found {format_shape(mask.shape)}"
        )
    if mask.dtype is DType.BOOL:
        return apply(cmd.where(), mask, *convert((mask, float("-inf"), 0), dtype)[1:])
    if not mask.dtype.is_float:
        raise DTypeError(f"MultiheadAttention: {name} must be bool or float, found {mask.dtype}")
    return mask.astype(dtype, copy=False)

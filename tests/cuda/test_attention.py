"""The softmax kernel and the decode kernel, at the sizes where their methods change."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cuda import attention
from tests.cuda.counting import assert_close, floats

# Two roundings to the dtype: of the weights, and of the result.
TOLERANCES = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}


def operands(rng, dtype, queries, keys, heads=(2, 4, 2), depths=(16, 24)):
    """The heads lie inside the positions, as a projection leaves them."""
    batch, query_heads, key_heads = heads
    shapes = [
        (batch, queries, query_heads, depths[0]),
        (batch, keys, key_heads, depths[0]),
        (batch, keys, key_heads, depths[1]),
        (batch, queries, query_heads, depths[1]),
    ]
    return [nnc.tensor(rng.standard_normal(shape), dtype) for shape in shapes]


def check(command, tensors, masks=(), differentiates=True):
    def results(device, backend):
        q, k, v, dy = (each.to(device).permute((0, 2, 1, 3)) for each in tensors)
        inputs = [q, k, v, *(each.to(device) for each in masks)]
        found = [command(*inputs, backend=backend)]
        if differentiates:
            found += [nnc.empty(each.shape, each.dtype, device) for each in (q, k, v)]
            padded = inputs + [None] * (4 - len(inputs))
            nnc.cmd_exec(command.backward, [dy, *padded], found[1:], backend=backend)
        return map(floats, found)

    for found, expected in zip(results("cuda:0", "cuda"), results("cpu", "reference"), strict=True):
        assert_close(found, expected, TOLERANCES[tensors[0].dtype.value])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (3, 37), (9, 13), (16, 24)])
@pytest.mark.parametrize("heads", [(2, 4, 2), (2, 3, 3)])
def test_masks_and_causality(dtype, queries, keys, heads):
    rng = np.random.default_rng(keys)
    tensors = operands(rng, dtype, queries, keys, heads)
    keep = nnc.tensor(rng.random((2, 1, 1, keys)) > 0.3)
    bias = nnc.tensor(rng.standard_normal((queries, keys)), dtype)
    command = cmd.scaled_dot_product_attention(is_causal=True, causal_align="bottom_right", fill=-3)
    check(command, tensors, (bias, keep), differentiates=keys < 100)


@pytest.mark.parametrize("depths", [(1, 1), (5, 3), (72, 130), (256, 8), (260, 8)])
def test_decoding_with_any_number_of_features(depths):
    tensors = operands(np.random.default_rng(0), "float32", 2, 19, (1, 2, 1), depths)
    check(cmd.scaled_dot_product_attention(), tensors, differentiates=False)


@pytest.mark.parametrize("keys", [600, 6100, 12100])
def test_rows_for_a_block_and_rows_beyond_shared_memory(keys):
    tensors = operands(np.random.default_rng(0), "bfloat16", 5, keys, (1, 1, 1), (8, 8))
    check(cmd.scaled_dot_product_attention(), tensors)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("queries", "keys"), [(150, 140), (130, 160)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_blocks_of_queries(dtype, queries, keys, align, monkeypatch):
    monkeypatch.setattr(attention, "WORKSPACE_BYTES", 1)
    tensors = operands(np.random.default_rng(0), dtype, queries, keys, (1, 2, 1), (8, 8))
    check(cmd.scaled_dot_product_attention(is_causal=True, causal_align=align), tensors)


@pytest.mark.parametrize("guard", ["hidden", "nan", "none"])
@pytest.mark.parametrize(("queries", "keys"), [(4, 9), (4, 600), (6, 9)])
@pytest.mark.parametrize("spoils_values", [False, True])
def test_guards(guard, queries, keys, spoils_values):
    rng = np.random.default_rng(0)
    tensors = operands(rng, "float32", queries, keys, (1, 1, 1))
    if spoils_values:
        tensors[2].numpy()[0, 2, 0, 1] = np.nan
    bias = np.zeros((queries, keys), "f")
    bias[0], bias[1, 3], bias[2, -1] = -np.inf, np.nan, np.inf
    command = cmd.scaled_dot_product_attention(guard=guard)
    check(command, tensors, [nnc.tensor(bias)], differentiates=keys < 100)

"""TfIdfVectorizer, on integer tokens."""

from __future__ import annotations

import itertools

import numpy as np

from nnc import cmd
from nnc.core import dims
from nnc.core.dtypes import Array, DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import format_shape
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol


@operator("TfIdfVectorizer")
def _tf_idf_vectorizer(op: Op, x: Symbol) -> Symbol:
    if x.ndim not in (1, 2):
        raise ShapeError(f"X must be [C] or [N, C], found shape {format_shape(x.shape)}")
    if (listed := op.attribute("pool_int64s")) is None:
        raise ParameterError("a pool of strings is not supported")
    pool, places = np.array(listed, np.int64), np.array(op.attribute("ngram_indexes"), np.int64)
    lengths = range(op.attribute("min_gram_length"), op.attribute("max_gram_length") + 1)
    tokens, skips = op.cast(x, DType.INT64), op.attribute("max_skip_count")
    counts = []
    # The pool holds all 1-grams, then all 2-grams, and so on.
    sections = itertools.pairwise([*op.attribute("ngram_counts"), len(pool)])
    for length, (start, end) in enumerate(sections, 1):
        grams = pool[start:end].reshape(-1, length)
        total = op.constant(0, DType.FLOAT32).expand((*x.shape[:-1], len(grams)))
        for step in range(1, 2 + skips * (length > 1)) if length in lengths and len(grams) else ():
            total = op.apply(cmd.add(), total, _occurrences(op, tokens, grams, step))
        counts.append(total)
    found = op.apply(cmd.concat(-1), *counts)
    if found.shape[-1] != len(places) or places.min(initial=0) < 0:
        raise ParameterError("ngram_indexes must have one position for each n-gram in the pool")
    mode, weights = op.choice("mode", "TF", "IDF", "TFIDF"), op.attribute("weights")
    if mode == "IDF":
        found = op.apply(cmd.clamp(max=1), found)
    if mode != "TF" and weights:
        found = op.apply(cmd.mul(), found, op.constant(weights, DType.FLOAT32))
    y = op.constant(0, DType.FLOAT32).expand((*x.shape[:-1], int(places.max(initial=-1)) + 1))
    spread = op.constant(places).expand(found.shape)
    return op.apply(cmd.scatter_elements(-1, "add"), y, spread, found)


def _occurrences(op: Op, tokens: Symbol, grams: Array, step: int) -> Symbol:
    """Counts each of `grams` [P, length] in each row of `tokens`, with its items `step` apart."""
    rows, length = tokens.shape[:-1], grams.shape[1]
    starts = dims.larger(tokens.shape[-1] - (length - 1) * step, 0)
    matches = op.constant(True)
    for item, wanted in enumerate(grams.T):
        window = reshaped(tokens[..., item * step : item * step + starts], (*rows, 1, starts))
        is_equal = op.apply(cmd.equal(), window, op.constant(wanted[:, None]))
        matches = op.apply(cmd.logical_and(), matches, is_equal)
    return op.apply(cmd.reduce_sum(-1, keepdims=False), op.cast(matches, DType.FLOAT32))

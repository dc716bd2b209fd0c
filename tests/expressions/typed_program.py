"""A user's program for type checkers. Strict mypy reports each ignore that has no error."""

from typing import assert_type

import numpy as np

import nnc
from nnc import Symbol, Tensor, cmd, exp


def results(t: Tensor, g: nnc.Graph, p: nnc.nn.Parameter) -> None:
    s, array = g.input("s", ("n", 3)), np.ones(3)
    assert_type(cmd.relu()(t), Tensor)
    assert_type(cmd.relu()(array), Tensor)
    assert_type(cmd.gemm()(t, s, None), Symbol)
    assert_type(cmd.gemm()(t, p), Tensor)
    assert_type(cmd.top_k(2)(s), tuple[Symbol, Symbol])
    assert_type(g.add(cmd.relu(), [s]), Symbol)
    assert_type(g.add(cmd.relu(), ["s"], "y"), Symbol)
    assert_type(g.add(cmd.top_k(2), [s]), tuple[Symbol, Symbol])
    assert_type((t @ t.T + 1).sum(0), Tensor)
    assert_type((t * s).mean(), Symbol)
    assert_type(exp(p), Tensor)
    assert_type(nnc.exp(2.0), Tensor)
    assert_type(nnc.where(t > 0, s, 0), Symbol)
    assert_type(nnc.concat([t, t]), Tensor)
    assert_type(nnc.concat([s, s]), Symbol)
    assert_type(nnc.stack([t, s]), Symbol)
    assert_type(nnc.split(s, 3, axis=1), list[Symbol])
    assert_type(nnc.einsum("ij,j", s, t), Symbol)
    assert_type(nnc.zeros((2, 3), dtype="int8"), Tensor)
    assert_type(nnc.zeros_like(s), Symbol)
    assert_type(nnc.random.normal(size=(2, 3)), Tensor)
    assert_type(nnc.linalg.norm(s), Symbol)
    assert_type(nnc.load_weights("w.npz"), dict[str, Tensor])
    g.output("positions", nnc.arange(s.shape[0]))


def mistakes(t: Tensor, s: Symbol) -> None:
    cmd.relu(t)  # type: ignore[call-arg]
    cmd.matmul()  # type: ignore[attr-defined]
    cmd.relu()(s).numpy()  # type: ignore[attr-defined]
    cmd.add()(t, "t")  # type: ignore[arg-type]
    nnc.cat([t, t])  # type: ignore[attr-defined]
    nnc.sum(t, dim=0)  # type: ignore[call-arg]
    nnc.exp(None)  # type: ignore[arg-type]
    t.unsqueeze(0)  # type: ignore[attr-defined]
    t.size()  # type: ignore[operator]

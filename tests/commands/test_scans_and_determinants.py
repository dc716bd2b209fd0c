"""Scans and determinants at the values where the plain formulas fail."""

import numpy as np
import pytest

from nnc import cmd

pytestmark = pytest.mark.one_isa


def gradient(target, command, dy, x):
    dx = target.tensor(np.empty_like(x))
    target.execute(command.backward, [target.tensor(dy), target.tensor(x)], [dx])
    return dx.to("cpu").numpy()


def test_logcumsumexp_takes_masked_and_huge_scores(target):
    x = np.array([-np.inf, -np.inf, 1000, -np.inf, 1000])
    found = target.compute(cmd.logcumsumexp(0), x)
    np.testing.assert_allclose(found, [-np.inf, -np.inf, 1000, 1000, 1000 + np.log(2)], 1e-15)
    found = gradient(target, cmd.logcumsumexp(0), np.ones(5), x)
    np.testing.assert_allclose(found, [0, 0, 2.5, 0, 0.5], 1e-12)


def test_the_gradient_of_cumprod_at_zeros(target):
    x = np.array([2.0, 0, 3, 0, 5])
    assert gradient(target, cmd.cumprod(0), np.ones(5), x).tolist() == [1, 8, 0, 0, 0]


def test_the_gradient_of_a_singular_matrix(target):
    x = np.array([[1.0, 2], [2, 4]])
    assert target.compute(cmd.det(), x) == 0
    np.testing.assert_allclose(gradient(target, cmd.det(), np.ones(()), x), [[4, -2], [-2, 1]])


def test_large_pivots_do_not_overflow_before_small_ones_make_up_for_them(target):
    x = np.diag([1e200, 1e-200, 1e200, -1e-200])
    assert target.compute(cmd.det(), x) == pytest.approx(-1, rel=1e-12)

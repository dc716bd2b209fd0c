import numpy as np

import nnc
from nnc.testing.sample_call import read


def random(*shape, seed=0, dtype="float32"):
    return nnc.tensor(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def total(x):
    return nnc.cmd.reduce_sum(keepdims=False)(x)


def assert_close(found, expected, tolerance=1e-5, message=""):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, tolerance, message)
        return
    expected = read(expected) if isinstance(expected, nnc.Tensor) else np.asarray(expected)
    assert found.shape == expected.shape, message
    np.testing.assert_allclose(read(found), expected, tolerance, tolerance, err_msg=message)


def live(references):
    return sum(reference() is not None for reference in references)

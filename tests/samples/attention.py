import numpy as np

from nnc import cmd
from nnc.backends.reference.common.sums import sum_into
from nnc.testing.arrays import ROUNDINGS
from tests.samples.record import Case, Operand, around, samples, scaled

attention = cmd.scaled_dot_product_attention
TOP_LEFT, BOTTOM_RIGHT = {"is_causal": True}, {"is_causal": True, "causal_align": "bottom_right"}


def hiding(rng, shape, dtype):
    """An added mask with -inf in half of its places, and in all of its first row."""
    mask = np.where(rng.random(shape) < 0.5, -np.inf, rng.standard_normal(shape))
    mask[..., 0, :] = -np.inf
    return mask


def kept(*shape):
    return Operand(shape, dtype="bool")


def attending(
    heads, queries, keys, features=(4, 3), mask=None, key_heads=None, keep=None, **params
):
    """`heads` is the batch size, and may go on to the number of heads."""
    shared = heads if key_heads is None else (heads[0], key_heads)
    q, k, v = (*heads, queries, features[0]), (*shared, keys, features[0]), (*shared, keys)
    return Case(attention(**params), q, k, (*v, features[1]), mask, *[keep] * bool(keep))


def one_rounding(x, dtype):
    """The magnitude whose tolerance is the error of rounding `x` once, to a 16-bit dtype."""
    half_ulp = np.maximum(x, 2.0**-14) * 2.0**-11 if dtype == np.float16 else x * 2.0**-8
    return half_ulp / (ROUNDINGS * np.finfo(np.float32).eps)


def attention_terms(trial):
    """The same products on absolute values. A rounded score is a relative error of its weight."""
    command, named = trial.command.forward, trial.named
    q, k, v, mask = named["q"], named["k"], named["v"], named.get("mask")
    keep = named.get("keep")
    if not (q.size and k.size and v.size):
        return [1] * len(trial.outputs)
    group, factor = q.shape[1] // k.shape[1] if q.ndim == 4 else 1, command.factor(q.shape[-1])
    k, v = np.repeat(k, group, 1), np.repeat(v, group, 1)
    identity = np.broadcast_to(np.eye(k.shape[-2]), (*k.shape[:-1], k.shape[-2]))
    weights = command(q, k, identity, mask, keep, backend="reference").numpy()
    q, k, v = abs(factor * q), abs(k), abs(v)
    exponents = q @ k.mT + (0 if mask is None else np.nan_to_num(abs(mask), posinf=0))
    narrowing = one_rounding(weights, trial.inputs[0].dtype) if trial.has_narrow_products else 0
    weights = weights * (1 + exponents + (weights * exponents).sum(-1, keepdims=True)) + narrowing
    # In float32 a weight below e^-60 may be dropped, which is all of it and not a rounding.
    weights += (trial.inputs[0].dtype != np.float64) * np.exp(-60) / np.finfo(np.float32).eps
    if not trial.command.is_backward:
        return [weights @ v]

    def over_group(x):
        return x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)

    dy = abs(named["dy"])
    dweights = dy @ v.mT
    dscores = weights * (dweights + dweights.max(-1, keepdims=True))
    # A term that is not finite adds nothing to the gradients that it is hidden from.
    dscores, q, k = (np.nan_to_num(x, posinf=0) for x in (dscores, q, k))
    dmask = np.zeros(() if mask is None else mask.shape)
    sum_into(dmask, dscores)
    dk, dv = over_group(dscores.mT @ q), over_group(weights.mT @ dy)
    return [abs(factor) * dscores @ k, dk, dv, dmask, None]


samples(
    attention,
    small=[
        attending((2, 2), 3, 5),
        attending((2,), 9, 4, mask=(9, 4), scale=-0.7),
        attending((1, 4), 9, 11, key_heads=2, mask=kept(4, 1, 11), **TOP_LEFT),
        attending((2, 2), 1, 6, key_heads=1, mask=kept(2, 1, 1, 6), **BOTTOM_RIGHT),
        attending((1, 2), 10, 3, **BOTTOM_RIGHT),
        attending((2,), 3, 5, mask=Operand((3, 5), hiding), **BOTTOM_RIGHT),
        attending((1, 1), 8, 5, mask=Operand((8, 5), hiding)),
        Case(
            attention(),
            Operand((1, 8, 2), scaled(1, 30)),
            Operand((1, 4, 2), scaled(0.1, -30)),
            (1, 4, 2),
        ),
        attending((2, 4), 3, 5, key_heads=2, mask=(4, 1, 5), **TOP_LEFT),
        attending((2, 2), 9, 3, mask=(2, 1, 9, 1), guard="nan"),
        attending((2,), 9, 2, mask=(), guard="none", learns_mask=True),
        attending((1, 2), 9, 2, keep=kept(9, 2), fill=-3e38),
        attending((2,), 3, 4, mask=(3, 4), keep=kept(2, 1, 4), fill=-1, **BOTTOM_RIGHT),
        attending((2,), 8, 0, mask=(8, 1), guard="none"),
        attending((0, 2), 3, 4, mask=(3, 4)),
        attending((0, 2), 3, 4),
        attending((1, 0), 3, 4),
        attending((2,), 0, 4),
        attending((2,), 8, 0),
        attending((2,), 8, 3, (0, 2)),
        attending((2,), 8, 3, (2, 0)),
    ],
    edges=[
        # Panels of 1 to 4 vectors of queries, and tiles of 6 keys or features.
        *(attending((2,), n, n // 4 + 3, (n // 8 + 1, n // 3)) for n in (*around(16, 64), 33, 49)),
        # Blocks of 128 keys, and of 64 queries or more.
        *(attending((1, 2), 20, keys, (8, 7), **BOTTOM_RIGHT) for keys in around(128)),
        attending((1, 2), 150, 150, (16, 16), key_heads=1, **TOP_LEFT),
        attending((1,), 200, 70, mask=kept(200, 70), **BOTTOM_RIGHT),
        attending((1,), 70, 300, mask=Operand((70, 300), hiding), **BOTTOM_RIGHT),
        attending((2, 2), 37, 260, mask=kept(2, 1, 1, 260), scale=4),
        attending((1, 4), 1, 1031, (32, 17), key_heads=2),
        attending((2, 2), 140, 150, mask=(2, 1, 150), **TOP_LEFT),
        attending((1,), 70, 260, keep=kept(70, 260), fill=0.5, guard="nan"),
        attending((1,), 2, 1030, mask=(1030,), keep=kept(2, 1030), fill=0.5, guard="none"),
        attending((67, 3), 9, 9),
        # Lone queries, in parts of 1024 keys.
        *(attending((2,), 1, keys, (19, 35)) for keys in around(1024)),
        attending((1, 2), 3, 2050, (5, 17), mask=Operand((3, 2050), hiding), **BOTTOM_RIGHT),
        attending((2,), 2, 1030, mask=kept(2, 1, 1030), scale=4),
        attending((1,), 3, 1100, **TOP_LEFT),
        # Gradients in several parts, and with more keys than their kernel takes.
        attending((1, 2), 270, 20, (65, 17), key_heads=1, **BOTTOM_RIGHT),
        *(attending((1,), 9, keys) for keys in (2560, 2561)),
        # The widest heads that the fused kernels take, and wider ones.
        *(attending((1,), 9, 5, (size, size)) for size in (256, 257, 1024, 1025)),
    ],
    large=[attending((1, 2), 600, 700, (32, 24), key_heads=1, **BOTTOM_RIGHT)],
    refused=[
        (Case(attention(), (3, 4), (5, 4), (5, 4)), "rank 3 or all rank 4"),
        (Case(attention(), (1, 2, 3, 4), (1, 5, 4), (1, 5, 4)), "rank 3 or all rank 4"),
        (Case(attention(), (1, 3, 4), (1, 5, 2), (1, 5, 4)), "k must have shape"),
        (Case(attention(), (2, 3, 4), (1, 5, 4), (1, 5, 4)), "k must have shape"),
        (Case(attention(), (1, 3, 4), (1, 5, 4), (1, 6, 4)), "v must have shape"),
        (attending((1, 3), 2, 2, key_heads=2), "2 heads of k must divide the 3"),
        (attending((1, 3), 2, 2, key_heads=0), "0 heads of k must divide the 3"),
        (attending((1,), 2, 3, mask=(3, 2)), "mask must broadcast"),
        (attending((1,), 2, 3, mask=Operand((2, 3), dtype="int32")), "mask must be float32"),
        (attending((1,), 2, 3, fill=0), "fill needs the input keep"),
        (attending((1,), 2, 3, keep=kept(2, 3)), "at most 4 inputs"),
        (attending((1,), 2, 3, keep=(2, 3), fill=0), "keep must be bool"),
        (attending((1,), 2, 3, keep=kept(3, 2), fill=0), "keep must broadcast"),
        (attending((1,), 2, 3, mask=kept(2, 3), keep=kept(2, 3), fill=0), "mask must be float32"),
    ],
    magnitudes=attention_terms,
)

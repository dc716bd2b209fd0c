"""Seeded random functions with nested control flow, which take tensors and symbols alike."""

import random

import numpy as np

import nnc

SHAPE = (2, 3)


def run(function, *arrays, target=None, optimize=True, gradients=False):
    """Traces `function` into a graph. Returns its results, and then the first one's gradients."""
    graph = traced(function, *arrays, gradients=gradients)
    options = {"device": target.device, "backend": target.backend} if target else {}
    return results(graph.compile(optimize=optimize, **options), *arrays)


def traced(function, *arrays, gradients=False):
    graph = nnc.Graph()
    symbols = [graph.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
    found = function(*symbols)
    found = list(found) if isinstance(found, tuple | list) else [found]
    if gradients:
        found += graph.backward(found[0], [x for x in symbols if x.dtype.is_float])
    for position, symbol in enumerate(found):
        graph.output(f"y{position}", symbol)
    return graph


def results(plan, *arrays):
    outputs = plan.run({f"x{i}": x for i, x in enumerate(arrays)})
    return [y.to("cpu").numpy() for y in outputs.values()]


def random_program(seed):
    """Returns a function of three float64 arrays, and such arrays."""
    numbers = np.random.default_rng(seed)
    arrays = [numbers.normal(size=shape) for shape in (SHAPE, SHAPE, (3, 3))]

    def function(a, b, w):
        x, y = _block(seed, 0, [a, b], w, 2)
        return (x * x + y).sum()

    return function, arrays


def _block(seed, depth, given, w, count):
    choice, pool = random.Random(seed), list(given)
    for step in range(choice.randint(2, 4) if depth < 2 else choice.randint(0, 3)):
        is_nested = depth < 3 and (choice.random() < 0.4 or (depth, step) == (0, 1))
        make = _control if is_nested else _arithmetic
        pool += make(choice, depth, pool.copy(), w)
    # Results may repeat, swap or pass through the arguments.
    return [pool[-1], *(choice.choice(pool) for _ in range(count - 1))][:: choice.choice([1, -1])]


def _arithmetic(choice, depth, pool, w):
    x, y = choice.choice(pool[-2:]), choice.choice(pool)
    forms = [
        lambda: nnc.tanh(x + y),
        lambda: nnc.sin(x * y),
        lambda: nnc.tanh(x @ w + y),
        lambda: x @ nnc.sin(w).T * 0.5,
        lambda: x[::-1],
        lambda: (x.T * 0.5).reshape(*SHAPE),
        lambda: nnc.softmax(x, axis=0) - y.mean(axis=1, keepdims=True),
        lambda: x[0].expand(*SHAPE),
    ]
    return [choice.choice(forms)()]


def _control(choice, depth, pool, w):
    x, y = choice.choice(pool[-2:]), choice.choice(pool)
    seeds, rounds = [choice.getrandbits(32) for _ in range(3)], choice.randint(0, 3)

    def branch(seed, count=2):
        return lambda *values: tuple(_block(seed, depth + 1, [*pool, *values], w, count))

    match choice.randrange(4):
        case 0:
            return list(nnc.cond(x.sum() > 0.1, branch(seeds[0]), branch(seeds[1]), x, y))
        case 1:
            index = (x[0] > 0.1).astype("int32").sum() - 1
            return list(nnc.case(index, [branch(seed) for seed in seeds], x, y))
        case 2:
            _, *found = nnc.while_loop(
                lambda c: (c[0] < rounds) & (c[1].sum() < 3.1),
                lambda c: (c[0] + 1, *branch(seeds[0])(*c[1:])),
                (0, x, y),
                max_rounds=choice.randint(2, 4),
            )
            return found

    def body(carried, row):
        *carried, out = branch(seeds[0], 3)(row, *carried)
        return carried, out

    xs = nnc.stack([y, x, pool[0]])[:rounds]
    found, ys = nnc.scan(body, (x, y), xs, reverse=choice.random() < 0.3)
    return [*found, ys.sum(axis=0)]

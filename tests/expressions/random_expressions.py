"""Seeded random expressions, as Python source that nnc, NumPy and PyTorch can all evaluate.

    expression = generate(seed)
    expression.evaluate(np.asarray)         # NumPy's value
    expression.evaluate(nnc.tensor)         # nnc's, or pass symbols as `values`
    generate(seed, differentiable=True)     # floats only, and no index that PyTorch reads otherwise

Inputs are multiples of 1/4, and steps whose result jumps, such as `<` and `//`, apply only to
exact values. So two libraries never land on different sides of a jump.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

import nnc

LARGEST_SIZE = 400


@dataclasses.dataclass
class Expression:
    inputs: dict
    """The arrays that the source computes on, by name. A gradient is taken for the floats."""
    indices: dict
    """The arrays that the source indexes with."""
    source: str
    """Lines that each define a name. The last defines `result`."""

    def evaluate(self, convert, values=None):
        """Runs the source on `values`, and on `convert(array)` for every array that they lack."""
        names = {name: convert(array) for name, array in (self.inputs | self.indices).items()}
        names |= {**(values or {}), "cast": cast}
        with np.errstate(all="ignore"):
            exec(self.source, names)
        return names["result"]

    def __str__(self):
        arrays = (self.inputs | self.indices).items()
        return "".join(f"# {name}: {x.dtype}{list(x.shape)}\n" for name, x in arrays) + self.source


def cast(x, dtype):
    return x.astype(dtype) if hasattr(x, "astype") else x.to(_torch_dtype(dtype))


def _torch_dtype(name):
    import torch

    return getattr(torch, name)


def as_view(array, device="cpu", seed=0):
    """A tensor with the values of `array`, whose axes are permuted, spaced out and reversed."""
    random = np.random.default_rng(seed)
    order, steps = random.permutation(array.ndim), random.choice([1, 2, -1, -2], array.ndim)
    key = (*(slice(None, None, int(step)) for step in steps), ...)
    memory = np.ones([2 * array.shape[axis] for axis in order], array.dtype)
    corner = (*map(slice, array.shape), ...)
    memory.transpose(np.argsort(order))[key][corner] = array
    return nnc.tensor(memory, device=device).permute(np.argsort(order))[key][corner]


def generate(seed, *, differentiable=False, dtype="float32", steps=6):
    return _Generator(seed, differentiable, dtype).expression(steps)


class _Term(NamedTuple):
    name: str
    value: np.ndarray
    is_exact: bool


class _Generator:
    def __init__(self, seed, differentiable, dtype):
        self.random = np.random.default_rng(seed)
        self.differentiable, self.dtype = differentiable, dtype
        self.inputs, self.indices, self.lines, self.terms = {}, {}, [], []
        self.names = {"cast": cast}

    def expression(self, steps):
        x = self.input(tuple(self.random.integers(1, 5, self.random.integers(1, 4))))
        kinds = [self.arithmetic] * 3 + [self.with_number, self.unary, self.masked, self.product]
        kinds += [self.sliced, self.gathered, self.gathered]
        kinds += [] if self.differentiable else [self.stepwise, self.through_integers]
        for _ in range(steps):
            text, is_exact = self.pick(kinds)(x)
            with np.errstate(all="ignore"):
                value = np.asarray(eval(text, self.names))
            # Large values would cancel in later sums, which then differ by more than a rounding.
            if value.size <= LARGEST_SIZE and value.ndim <= 5 and np.all(np.abs(value) < 64):
                name = f"v{len(self.lines)}"
                self.lines.append(f"{name} = {text}")
                x = self.define(name, value, is_exact and np.all(value * 256 % 1 == 0))
        return Expression(self.inputs, self.indices, "\n".join([*self.lines, f"result = {x.name}"]))

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def define(self, name, value, is_exact):
        self.names[name] = value
        self.terms.append(_Term(name, value, is_exact))
        return self.terms[-1]

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        sizes = self.random.integers(1, 12, shape) * self.random.choice([-1, 1], shape)
        self.inputs[name] = np.asarray(sizes / 4, self.dtype)
        return self.define(name, self.inputs[name], True)

    def index(self, array):
        if array.size and self.random.random() < 0.3 and array.ndim == 1:
            return repr(array.tolist())
        name = f"i{len(self.indices)}"
        self.names[name] = self.indices[name] = array
        return name

    def partner(self, x):
        """An earlier term of the same shape, or a new input that broadcasts with `x`."""
        if self.random.random() < 0.4:
            return self.pick([term for term in self.terms if term.value.shape == x.value.shape])
        shape = [
            self.pick([size, size, 1]) if size != 1 else self.pick([1, 3]) for size in x.value.shape
        ]
        return self.input(tuple(shape[self.random.integers(len(shape) + 1) :]))

    def arithmetic(self, x):
        a, b = (x, self.partner(x))[:: self.pick([1, -1])]
        form = self.pick(["{} + {}", "{} - {}", "{} * {}", "{} / (abs({}) + 1)"])
        return form.format(a.name, b.name), a.is_exact and b.is_exact

    def with_number(self, x):
        forms = ["{} + 2", "1.5 - {}", "{} * -0.5", "3 * {}", "{} / 4", "2 / (abs({}) + 1)"]
        powers = ["{} ** 2", "{} ** 3", "(abs({}) + 1) ** -0.5", "1.5 ** {}"]
        form = self.pick(forms + powers)
        return form.format(x.name), x.is_exact and form in forms

    def unary(self, x):
        forms = ["-{}", "+{}", "abs({})" if x.is_exact else "-{}", "{}[None]"]
        forms += ["{}.T"] * (x.value.ndim == 2 or not self.differentiable)
        forms += ["{}.mT" if np.__version__ >= "2" else "{}[...]"] * (x.value.ndim >= 2)
        return self.pick(forms).format(x.name), x.is_exact

    def masked(self, x):
        y = self.partner(x)
        if not (x.is_exact and y.is_exact):
            return self.arithmetic(x)
        first = f"({x.name} {self.pick(['<', '<=', '>', '>=', '==', '!='])} {y.name})"
        second = f"({self.pick([0, 0.5, -1])} {self.pick(['<', '>=', '!='])} {x.name})"
        mask = self.pick([first, f"~{first}", *(f"({first} {sign} {second})" for sign in "&|^")])
        return f"{x.name} * {mask}", True

    def product(self, x):
        if not x.value.ndim:
            return self.arithmetic(x)
        size = x.value.shape[-1]
        y = self.input(self.pick([(size,), (size, 3), (1, size, 2)]))
        return f"{x.name} @ {y.name}", x.is_exact

    def stepwise(self, x):
        if not x.is_exact:
            return self.unary(x)
        divisor = self.pick([self.input(x.value.shape[-1:]).name, "0.75", "-2"])
        return f"{x.name} {self.pick(['//', '%'])} {divisor}", True

    def through_integers(self, x):
        if not x.is_exact:
            return self.unary(x)
        whole = f"cast({x.name} * 4, {self.pick(['int32', 'int64'])!r})"
        form = self.pick(["{} // 3", "{} // -2", "{} % 5", "{} % -3", "7 - {}", "{0} * ({0} > 1)"])
        return f"cast({form.format(whole)}, {self.dtype!r})", True

    def basic_entry(self, size):
        start, stop = (self.pick(["", "", *range(-size, size + 1)]) for _ in range(2))
        step = self.pick(["", 2] if self.differentiable else ["", 2, -1, -2])
        return self.pick([":", f"::{step}", f"{start}:{stop}:{step}", f"::{step}"])

    def position(self, size, shape=()):
        return self.random.integers(-size, size, shape)

    def sliced(self, x):
        shape = x.value.shape[self.random.integers(x.value.ndim + 1) :]
        entries = [self.pick([self.basic_entry(n), self.position(n) if n else ":"]) for n in shape]
        return f"{x.name}[{', '.join(map(str, ['...', *entries]))}]", x.is_exact

    def gathered(self, x):
        if not (x.value.size and x.value.ndim):
            return self.unary(x)
        return f"{x.name}[{self.key(x.value.shape)}]", x.is_exact

    def key(self, shape):
        """The text of an index that mixes arrays, a mask, integers, slices and new axes."""
        entries, sizes, count = [], list(shape), self.pick([1, 2, 3])
        # PyTorch does not count integers among the arrays when it places the result's axes.
        kinds = ["array", "array", "slice", "new"] + ["integer"] * (not self.differentiable)
        mask_at = self.pick([None, None, *range(len(sizes))])
        while sizes and not (entries and self.random.random() < 0.15):
            kind = "mask" if len(shape) - len(sizes) == mask_at else self.pick(kinds)
            if kind == "mask":
                taken = [sizes.pop(0) for _ in range(min(len(sizes), self.pick([1, 2])))]
                mask = self.random.random(taken) < 0.6
                entries.append(self.index(mask))
            elif kind == "array":
                # A last axis of 1 broadcasts with however many elements a mask selects.
                last = count if mask_at is None else 1
                own = self.pick([(last,), (last,), (2, last), (2, 1)])
                dtype = self.pick(["int64", "int32"])
                entries.append(self.index(self.position(sizes.pop(0), own).astype(dtype)))
            elif kind == "new":
                entries.append("None")
            else:
                size = sizes.pop(0)
                entries.append(self.basic_entry(size) if kind == "slice" else self.position(size))
        return ", ".join(map(str, entries)) + ","


def random_index(seed, shape):
    """A tuple that indexes an array of `shape`, whose axes must not be empty."""
    generator = _Generator(seed, False, "float32")
    return eval(f"np.s_[{generator.key(shape)}]", {"np": np}, generator.names)

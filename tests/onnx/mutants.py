"""Draws decomposed forms of the commands that the importer recognises, with random changes.

Some changes keep the meaning and some do not. The importer has to be right about either kind.
"""

import math

import numpy as np
import onnx

from tests.onnx.models import write

TYPES = {"float16": "float16", "float32": "float", "float64": "double", "bool": "bool"}


class Model:
    """A model that is being drawn, with values for its inputs."""

    def __init__(self, rng):
        self.rng = rng
        self.dtype = self.pick("float32", "float64")
        self.is_spoiled = self.chance(0.4)
        self.inputs, self.feed, self.weights, self.lines, self.outputs = [], {}, {}, [], []
        self.literals = {}
        self.sizes = {}
        self.opset = 18

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def usually(self, usual, *others):
        return self.pick(*others) if self.chance(0.07) else usual

    def name(self):
        return f"t{len(self.lines) + len(self.inputs) + len(self.weights) + len(self.literals)}"

    def noise(self, shape):
        return self.rng.standard_normal([self.sizes.get(size, size) for size in shape])

    def given(self, shape, values):
        name = self.name()
        self.inputs.append(f"{TYPES[values.dtype.name]}[{', '.join(map(str, shape))}] {name}")
        self.feed[name] = values
        return name

    def data(self, *shape):
        """An input, which may hold a number that is not finite."""
        values = self.noise(shape).astype(self.dtype)
        if self.is_spoiled and values.size and self.chance(0.5):
            values.flat[self.rng.integers(values.size)] = self.pick(np.nan, np.inf, -np.inf)
        return self.given(shape, values)

    def weight(self, values):
        self.weights[name := self.name()] = np.asarray(values, self.dtype)
        return name

    def literal(self, values, dtype=None):
        self.literals[name := self.name()] = np.asarray(values, dtype or self.dtype)
        return name

    def number(self, value):
        """Mostly the plain number. It may be a little off, broadcast, or learned."""
        match self.usually("plain", "off", "negated", "deep", "learned", "input"):
            case "off":
                return self.literal(value * 0.99 if value else 0.01)
            case "negated" if math.isfinite(value):
                return self.literal(-value)
            case "deep":
                return self.literal(np.full([1] * self.pick(1, 3, 5), value))
            case "learned" if 0 < value < 10:
                return self.node("Abs", self.weight(value))
            case "input":
                return self.given([1], np.full(1, value, self.dtype))
        return self.literal(value)

    def node(self, operator, *inputs):
        """A float result may get a second reader, as an output of the model."""
        name = self.name()
        if operator in ("Add", "Mul") and self.chance(0.5):
            inputs = inputs[::-1]
        self.lines.append(f"{name} = {operator}({', '.join(inputs)})")
        if operator not in ("IsNaN", "Not", "Equal") and self.chance(0.03):
            self.outputs.append(name)
        return name

    def ordered(self, operator, a, b):
        """For an operator whose operands do not commute, and are now and then swapped."""
        return self.node(operator, *self.usually((a, b), (a, b), (b, a)))

    def reduced(self, operator, x, axes):
        axes = self.usually(axes, [-1], [-2], [0])
        return self.node(operator, x, self.literal(axes, "int64"))

    def save(self, folder, y):
        outputs = ", ".join(
            f"{TYPES[self.dtype]}[] {name}" for name in {y: 0, **dict.fromkeys(self.outputs)}
        )
        text = f"({', '.join(self.inputs)}) => ({outputs}) {{ {' '.join(self.lines)} }}"
        model = onnx.load(path := write(folder, text, self.opset, **self.weights))
        for name, values in self.literals.items():
            tensor = onnx.numpy_helper.from_array(values)
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
        onnx.save(model, path)
        return path

    def __str__(self):
        return "\n".join(map(str, [self.inputs, self.sizes, self.literals, *self.lines]))


def rows(m):
    m.sizes["n"] = m.pick(1, 4, 4, 0)
    return m.data("n", 4, 4)


def gelu(m):
    x = rows(m)
    other = m.usually(x, m.node("Neg", x))
    if m.chance(0.5):
        gate = m.node(m.usually("Erf", "Tanh"), m.ordered("Div", other, m.number(2**0.5)))
    else:
        cube = m.node("Mul", m.node("Pow", other, m.literal(m.usually(3, 2))), m.number(0.044715))
        inner = m.node("Mul", m.node("Add", x, cube), m.number((2 / math.pi) ** 0.5))
        gate = m.node(m.usually("Tanh", "Erf"), inner)
    factors = [x, m.node(m.usually("Add", "Sub"), gate, m.number(1)), m.number(0.5)]
    a, b, c = m.rng.permutation(factors)
    return m.node("Mul", m.node("Mul", a, b), c)


def swish(m):
    x = rows(m)
    gated = m.usually(x, m.node("Mul", x, m.number(1.702)), m.data(4))
    return m.node(m.usually("Mul", "Add"), x, m.node(m.usually("Sigmoid", "Tanh"), gated))


def affine(m, y):
    for operator in m.pick([], ["Mul"], ["Add"], ["Mul", "Add"], ["Add", "Mul"], ["Add", "Add"]):
        shape = m.pick([4], [4], [4], [4, 4], [4, 1], [1], [], [1, 1, 1, 4])
        y = m.node(operator, y, m.weight(m.noise(shape)))
    return y


def norm(m):
    d = x = rows(m)
    axes = m.pick([-1], [-1], [2], [1], [1, 2], [0, 2])
    if m.chance(0.6):
        d = m.ordered("Sub", x, m.reduced("ReduceMean", x, axes))
    squares = m.node("Mul", d, m.usually(d, x)) if m.chance(0.5) else None
    squares = squares or m.node("Pow", d, m.literal(m.usually(2, 4)))
    variance = m.reduced(m.usually("ReduceMean", "ReduceSum"), squares, axes)
    radicand, top = m.node("Add", variance, m.number(m.pick(1e-5, 1 / 3, 0))), m.usually(d, x)
    match m.pick("Div", "Reciprocal", "one over", "Pow"):
        case "Div":
            return affine(m, m.ordered("Div", top, m.node("Sqrt", radicand)))
        case "Reciprocal":
            factor = m.node("Reciprocal", m.node("Sqrt", radicand))
        case "one over":
            factor = m.ordered("Div", m.number(1), m.node("Sqrt", radicand))
        case _:
            factor = m.node("Pow", radicand, m.number(-0.5))
    return affine(m, m.node("Mul", top, factor))


def softmax(m):
    x, axes = m.data(4, 4, 4), m.pick([-1], [1], [2], [1, 2])
    shifted = m.ordered("Sub", x, m.reduced(m.usually("ReduceMax", "ReduceMin"), x, axes))
    powers = m.node("Exp", shifted)
    total = m.reduced("ReduceSum", m.usually(powers, m.node("Exp", x)), axes)
    if m.chance(0.5):
        return m.ordered("Div", powers, total)
    return m.ordered("Sub", m.usually(shifted, x), m.node("Log", total))


def product(m):
    x, w = m.data(2, 4, 4), m.weight(m.noise([4, 4]))
    if m.chance(0.4):
        return affine(m, m.ordered("MatMul", x, m.usually(w, m.weight(m.noise([4])))))
    flat, bias = m.node("Flatten<axis=2>", x), m.weight(m.noise(m.pick([4], [], [1, 4], [8, 1])))
    options = m.pick("<transB=0>", "<transB=1>", "<alpha=0.5>", "<beta=2.0>")
    y = m.node(f"Gemm{options}", flat, w, *[bias] * m.pick(0, 1))
    shape = m.pick([2, 4, 4], [4, 2, 4], [2, 2, 2, 4], [2, 8, 2], [1, 8, 4])
    y = m.node("Reshape", y, m.literal(shape, "int64"))
    return affine(m, y) if shape == [2, 4, 4] else y


def attention(m):
    # These numbers of queries reach decode attention, the matrix products and flash attention.
    m.sizes.update(b=2, h=2, l=m.pick(1, 3, 5, 20), s=m.pick(0, 1, 6, 6, 6, 6))
    lead = m.pick(["b"], ["b", "h"])
    # Without keys there are no scores, but the command's factor still multiplies the queries.
    # So a NaN among them would reach that factor's gradient, which the manual allows.
    m.is_spoiled &= m.sizes["s"] > 0

    def loosely(*sizes):
        """Each size may go by a name of its own, and may then turn out to be 1."""
        for size in sizes:
            if m.chance(0.15):
                m.sizes[name := f"{size}{len(m.sizes)}"] = m.pick(1, m.sizes[size])
                yield name
            else:
                yield m.usually(size, 1, m.sizes[size])

    def mask_shape():
        return m.pick([*lead, "l", "s"], ["l", "s"], ["s"], [*lead, 1, "s"], ["l", 1])

    def keep():
        shape = [size if size == 1 else next(loosely(size)) for size in mask_shape()]
        kept = m.noise(shape) > -0.5
        if kept.ndim > 1 and m.chance(0.5):
            kept[..., :1, :] = False
        return m.given(shape, kept)

    def scaled(x):
        match m.pick("none", "none", "Mul", "Div", "learned"):
            case "Mul" | "Div" as operator:
                return m.node(operator, x, m.number(m.pick(0.5, 3, -2)))
            case "learned":
                return m.node("Mul", x, m.weight(0.7))
        return x

    q, k = m.data(*loosely(*lead, "l"), 4), m.data(*loosely(*lead), "s", 4)
    v = m.data(*loosely(*lead), "s", 3)
    if len(lead) == 2 and m.chance(0.2):
        # One head of keys and values serves both heads of queries.
        k, v = (_repeated(m, m.data(2, 1, 1, m.sizes["s"], depth), depth) for depth in (4, 3))
    order = [*range(len(lead)), len(lead) + 1, len(lead)]
    keys = m.node(f"Transpose<perm={order}>", k)
    scores = scaled(m.node("MatMul", scaled(q), scaled(keys)))

    lowest, bias = float(np.finfo(np.float32).min), None
    if m.chance(0.5):
        fill = m.number(m.pick(-np.inf, -np.inf, lowest, lowest, -1e4))
        condition = m.node("Not", keep()) if (is_negated := m.chance(0.4)) else keep()
        scores = m.node("Where", condition, *[scores, fill][:: -1 if is_negated else 1])
    for _ in range(m.pick(0, 0, 1, 1, 2)):
        match m.pick("input", "hiding", "hiding", "keys", "queries", "learned"):
            case "input":
                bias = m.data(*mask_shape())
            case "hiding":
                bias = m.node("Where", keep(), m.literal(0), m.literal(m.pick(-np.inf, lowest)))
            case "keys":
                bias = m.node("ReduceSumSquare", keys, m.literal([-2], "int64"))
            case "queries":
                bias = m.node("Mul", m.node("ReduceMean", q, m.literal([-1], "int64")), m.data("s"))
            case _:
                bias = m.weight(m.noise(m.pick([], [m.sizes["s"]])))
        scores = m.node("Add", scores, bias)

    weights = m.node(f"Softmax<axis={m.usually(-1, -2)}>", scores)
    match m.pick("none", "none", "isnan", "isnan", "max"):
        case "isnan":
            weights = m.node("Where", m.node("IsNaN", weights), m.number(0), weights)
        case "max" if bias and bias not in m.weights and m.sizes["s"]:
            peak = m.node("ReduceMax", bias, m.literal([-1], "int64"))
            is_blind = m.node("Equal", peak, m.number(-np.inf))
            weights = m.node("Where", is_blind, m.number(0), weights)
    return m.node("MatMul", weights, v)


def _repeated(m, x, depth):
    keys = m.sizes["s"]
    expanded = m.node("Expand", x, m.literal([2, 1, 2, keys, depth], "int64"))
    return m.node("Reshape<allowzero=1>", expanded, m.literal([2, 2, keys, depth], "int64"))


def rotary(m):
    m.sizes.update(b=2, l=m.pick(1, 3, 3, 0), other=m.pick(1, 2))
    depth, width = m.pick((4, 4), (4, 4), (2, 2), (6, 4), (5, 2))
    half, is_interleaved, is_by_pairs = width // 2, m.chance(0.4), m.chance(0.3)
    whole = m.data(m.pick("b", "b", "b", 1, "other"), "l", depth)

    def sliced(x, *bounds):
        start, stop, step = (*bounds, 1)[:3]
        axis = m.pick(-1, 2)
        return m.node("Slice", x, *(m.literal([n], "int64") for n in (start, stop, axis, step)))

    def joined(a, b):
        a, b = m.usually((a, b), (b, a))
        if is_interleaved == m.usually(False, True):
            return m.node(f"Concat<axis={m.pick(-1, 2)}>", a, b)
        axis = m.usually(-1, -2)
        columns = (m.node("Unsqueeze", x, m.literal([axis], "int64")) for x in (a, b))
        stacked = m.node(f"Concat<axis={axis}>", *columns)
        return m.node("Reshape", stacked, m.literal([0, 0, width], "int64"))

    def table(shape):
        """Each feature has its own entry, which may be trained."""
        is_learned = m.chance(0.3) and not set(shape) & {"b", "l", "other"}
        return m.weight(m.noise(shape)) if is_learned else m.data(*shape)

    x = whole if width == depth else sliced(whole, 0, width)
    source = m.usually(x, m.node("Neg", x))
    bounds = [(0, 99, 2), (1, 99, 2)] if is_interleaved else [(0, half), (m.pick(half, -half), 99)]
    a, b = (sliced(each, *part) for each, part in zip((x, source), bounds, strict=True))
    a, b = m.usually((a, b), (b, a), (a, a))
    lead = m.pick(["l"], ["l"], ["b", "l"], [1, "l"], ["other", 1], [], [])
    columns = half if is_by_pairs else width
    cos = table([*lead, m.usually(columns, 1)])
    sin = m.usually(table([*m.usually(lead, []), columns]), cos)
    if is_by_pairs:
        first = m.ordered("Sub", m.node("Mul", a, cos), m.node("Mul", b, sin))
        terms = m.node("Mul", b, m.usually(cos, sin)), m.node("Mul", m.usually(a, b), sin)
        y = joined(first, m.node(m.usually("Add", "Sub"), *terms))
    else:
        rotated = joined(m.node(m.usually("Neg", "Abs"), b), a)
        terms = m.node("Mul", m.usually(x, source), cos), m.node("Mul", rotated, sin)
        y = m.node(m.usually("Add", "Sub"), *terms)
    if width == depth or m.inputs[0].count("[b") == 0:
        return y
    rest = sliced(m.usually(whole, m.node("Neg", whole)), m.usually(width, 1, 0), 99)
    return m.node("Concat<axis=-1>", *m.usually((y, rest), (rest, y)))


def grouped_heads(m):
    """ONNX's own Attention, on keys and values that the model has repeated."""
    m.opset = 23
    m.sizes.update(b=2, l=m.pick(1, 3), s=m.pick(1, 5))

    def repeated(heads, axis):
        single = m.node("Unsqueeze", m.data("b", heads, "s", 4), m.literal([axis], "int64"))
        shape = np.insert([1] * 4, axis, 4 // heads)
        expanded = m.node("Expand", single, m.literal(shape, "int64"))
        return m.node("Reshape", expanded, m.literal([0, 4, -1, 4], "int64"))

    heads = m.pick(1, 2, 2)
    k, v = (repeated(m.usually(heads, 1, 2, 4), m.usually(2, 1)) for _ in range(2))
    q, mask = m.data("b", m.pick(4, 8), "l", 4), m.pick([], [m.data("l", "s")])
    return m.node(f"Attention<is_causal={m.pick(0, 1)}>", q, k, v, *mask)


def widened(m):
    """A float16 model that computes a norm or a softmax in float32."""
    m.dtype = "float16"

    def step(operator, *inputs):
        m.lines.append(f"{(name := m.name())} = {operator}({', '.join(inputs)})")
        return name

    def in_float32(x, function):
        wide = step("Cast<to=1>", x)
        return m.node("Cast<to=10>", function(wide) if m.chance(0.8) else step("Abs", wide))

    def rms_norm(x):
        mean = step("ReduceMean", step("Mul", x, x), m.literal([m.pick(-1, 1)], "int64"))
        return step("Div", x, step("Sqrt", step("Add", mean, m.literal(0.1, "float32"))))

    x = m.data(2, 4, 4)
    if m.chance(0.4):
        return affine(m, in_float32(x, rms_norm))
    scores = m.node("Add", m.node("MatMul", x, m.data(2, 4, 5)), m.data(4, 5))
    softmax = f"Softmax<axis={m.usually(-1, 1)}>"
    if m.chance(0.5):
        weights = in_float32(scores, lambda wide: step(softmax, wide))
    else:
        weights = in_float32(m.node(softmax, scores), lambda wide: wide)
    return m.node("MatMul", weights, m.data(2, 5, 3))

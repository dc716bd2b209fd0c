"""A traced lowering serves new sizes, and gives the very bytes that lowering them would."""

import collections
import contextlib
import math
import operator
import random

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.base import find_backend
from nnc.compiler import tracing
from nnc.compiler.preparation import Request, prepare
from nnc.core import traced
from nnc.core.dtypes import as_dtype
from nnc.core.layout import Layout
from nnc.native import ffi, lib
from tests.graph.decoders import decoder
from tests.graph.helpers import assert_same_bits, batch, classifier, noise, results
from tests.graph.test_templates import feed_for
from tests.samples import SAMPLES

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(traced.smaller, traced.larger, min, max),
    lambda a, b: math.ceil(a / b),
    lambda a, b: math.floor(0.3 * a - b),
    lambda a, b: abs(a) if b else -a,
    lambda a, b: a if a <= b else int(b),
    lambda a, b: (a >= b) + (a == b) + b.bit_length(),
    lambda a, b: traced.length_of(traced.range_of(a, b, 3)),
    lambda a, b: traced.length_of(traced.sliced(9, slice(a, b, -2))),
    lambda a, b: traced.range_of(a, b) == traced.range_of(3, a + 4),
    lambda a, b: sum(traced.sliced(abs(a) % 7, slice(b, None))),
]


@pytest.fixture
def answers(monkeypatch):
    """Counts the answers to new requests by class, and checks each replay against a lowering."""
    counts, original, seen = collections.Counter(), tracing.Tracer.prepare, set()

    def checked(tracer, request):
        answer = original(tracer, request)
        if request not in seen:
            seen.add(request)
            counts[type(answer).__name__] += 1
        if isinstance(answer, tracing.Replayed):
            assert_same_code(answer, request)
        return answer

    monkeypatch.setattr(tracing.Tracer, "prepare", checked)
    return counts


def assert_same_code(replayed, request):
    try:
        plain = prepare(request)
    except nnc.Error as error:
        pytest.fail(f"a replay accepted what lowering refuses: {error}")
    assert replayed.layouts == plain.layouts
    assert replayed.code.operands == plain.code.operands
    assert replayed.structure == plain.structure
    steps = ffi.from_buffer("nnc_step[]", replayed.code.steps)
    for step, expected in zip(steps, plain.subprogram.steps, strict=True):
        arguments = ffi.buffer(expected.arguments)[:]
        assert step.kernel == expected.kernel
        assert ffi.buffer(step.arguments, len(arguments))[:] == arguments


def replayed_number(trace, number, inputs):
    """The value of a traced number for other inputs, or None if a guard fails."""
    store = (lib.NNC_STORE_INTEGER, trace.register_of(number), 8, 0, False)
    instructions = ffi.new("nnc_instruction[]", [*trace.instructions, store])
    arrays = instructions, ffi.new("double[]", trace.registers), ffi.new("char[8]")
    counts = len(instructions), len(trace.registers), len(inputs), 8
    result = ffi.new("int64_t *")
    fits = lib.nnc_replay(
        ffi.new("nnc_trace *", (*arrays, *counts)), inputs, ffi.cast("char *", result)
    )
    return result[0] if fits else None


def test_random_arithmetic_replays_as_python_computes_it():
    rng, served = random.Random(0), 0
    for _ in range(600):
        program = [(rng.choice(OPERATIONS), *rng.choices(range(4 + n), k=2)) for n in range(4)]

        def compute(inputs, program=program):
            numbers = [*inputs, 5, -2]
            for function, a, b in program:
                numbers.append(function(numbers[a], numbers[b]))
            return sum(numbers[4:])

        def outcome(inputs):
            with contextlib.suppress(ZeroDivisionError):
                return compute(inputs)

        first, *others = ([rng.randint(-12, 12) for _ in range(2)] for _ in range(12))
        if outcome(first) is not None:
            trace = traced.Trace(first)
            number = compute([traced.Traced(trace, *each) for each in enumerate(first)])
            assert replayed_number(trace, number, first) == outcome(first)
            for inputs in others:
                found = replayed_number(trace, number, inputs)
                assert found in (None, outcome(inputs))
                served += found is not None
    assert served > 1000


def test_a_replay_fails_where_doubles_would_round():
    trace = traced.Trace([3])
    number = traced.Traced(trace, 0, 3) * 2**40 + 1
    assert replayed_number(trace, number, [2**12]) == 2**52 + 1
    assert replayed_number(trace, number, [2**13]) is None
    assert replayed_number(trace, traced.Traced(trace, 0, 3), [2**53]) is None


@pytest.mark.parametrize("use", [hash, repr, str, lambda n: 2**60 // n, lambda n: n // 0.5])
def test_what_a_trace_cannot_record_ends_it(use):
    with pytest.raises(traced.UntraceableError):
        use(traced.Traced(traced.Trace([3]), 0, 3))


def requests_for(case, dtype, backend, old, new):
    """The case's forward and backward, with the size `new` on each axis that had `old`."""
    inputs = tuple(
        x and Layout.dense([new if n == old else n for n in x.shape], as_dtype(x.dtype or dtype))
        for x in case.inputs
    )

    def request(command, operands):
        call = command.resolve([x and x.spec for x in operands])
        operands += (None,) * (len(call.inputs) - len(operands))
        return Request(backend, command, operands, (), call.outputs, False)

    yield (forward := request(case.command, inputs))
    outputs = tuple(y and Layout.dense(*y) for y in forward.outputs)
    yield request(case.command.backward, (*outputs, *forward.inputs, *outputs))


def trace_samples(backend, most_cases):
    """Yields the title of each command, in each direction, whose traces have served other sizes."""
    for samples in SAMPLES.values():
        dtype = "float32" if "float32" in samples.dtypes else samples.dtypes[0]
        cases = [case for case in samples.small if case.inputs and case.inputs[0]]
        for case in [case for case in cases if len(case.inputs[0].shape) > 1][:most_cases]:
            for old in {case.inputs[0].shape[0], case.inputs[0].shape[-1]}:
                tracers = collections.defaultdict(lambda: tracing.Tracer(names_sizes=False))
                for new in (30, 33, 35, 37, 1, 300):
                    with contextlib.suppress(nnc.Error):
                        for request in requests_for(case, dtype, backend, old, new):
                            answer = tracers[request.command].prepare(request)
                            if isinstance(answer, tracing.Replayed):
                                yield request.command.title


@pytest.mark.native
@pytest.mark.one_isa
def test_every_command_replays_rightly_or_not_at_all(target, answers):
    served = set(trace_samples(find_backend(target.backend, target.device), most_cases=1))
    assert {"add", "gemm", "softmax", "reduce_sum", "gemm backward"} <= served
    assert len(served) > len(SAMPLES)


def vocoder():
    """What a voice does: masks, dilated, depthwise and transposed convolutions, and gathers."""
    graph = nnc.Graph()
    x, order = graph.input("x", (1, 16, "n")), graph.input("order", ("n",), "int64")

    def layer(h, command, *shape):
        w = graph.parameter(f"w{len(graph.parameters)}", noise(*shape) / 8)
        return graph.add(cmd.tanh(), [graph.add(command, [h, w])])

    h = graph.add(cmd.index_select(axis=2), [x, order], "reordered")
    h = h * (nnc.arange(x.shape[2]) < order)
    h = layer(h, cmd.convolution(padding=3, dilation=3), 16, 16, 3) + h
    h = layer(h, cmd.convolution(padding=1, groups=16), 16, 1, 3)
    h = layer(h, cmd.convolution_transpose(stride=4, padding=2), 16, 8, 8)
    graph.output("y", layer(h, cmd.convolution(stride=2), 1, 8, 13)[..., ::-1])
    return graph


def phonemes(n):
    return {"x": noise(1, 16, n), "order": np.arange(n)[::-1]}


@pytest.mark.one_isa
def test_new_lengths_are_replayed_and_give_the_bits_of_a_new_plan(target, answers):
    graph = vocoder()
    plan = target.compile(graph)
    for n in (70, 75, 81, 90, 5, 300, 16, 64):
        assert_same_bits(
            results(plan, **phonemes(n)), results(target.compile(graph), **phonemes(n))
        )
    answers.clear()
    for n in (77, 83, 88):
        plan.run(phonemes(n))
    if target.backend == "cpu":
        assert set(answers) == {"Replayed"}


def test_a_decoders_tokens_are_replayed(answers):
    graph = decoder(2, stateful=True)
    session = graph.compile().session()
    for past in range(160):
        if past == 100:
            answers.clear()
        session.run(feed_for(graph, 1, 1, past))
    assert set(answers) == {"Replayed"}


def test_training_steps_are_replayed(answers):
    trainers = [classifier().minimize("loss", cmd.adam(rate=0.01)) for _ in range(2)]
    plan = trainers[0].compile()
    for size in range(20, 28):
        feed = batch(size, size)
        assert_same_bits(results(plan, **feed), results(trainers[1].compile(), **feed))
    assert answers["Replayed"] > answers["Prepared"] / 2


def test_errors_and_profiles_describe_the_replayed_sizes(answers):
    plan = vocoder().compile()
    for n in range(70, 76):
        plan.run(phonemes(n))
    answers.clear()
    with pytest.raises(nnc.BoundsError, match=r"reordered.*lie in \[-80, 80\), found 80"):
        plan.run({**phonemes(80), "order": np.arange(1, 81)[::-1]})
    assert "[1, 16, 79]" in nnc.profile(plan, phonemes(79), runs=1).table()
    assert set(answers) == {"Replayed"}
    with pytest.raises(nnc.ShapeError, match="a window of 13 does not fit an axis of x of size 12"):
        plan.run(phonemes(3))

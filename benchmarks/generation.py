"""Greedy text generation, in which every token meets a new length of the KV cache."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import nnc
from benchmarks import exports, llama_peer
from benchmarks.harness import PAUSE_SECONDS, Case, LazyCase, Unit
from benchmarks.runtimes import onnx_runtime
from nnc.compiler.preparation import prepare

NEW_TOKENS, ROUNDS = 64, 3
TITLES = {"smollm2": "SmolLM2", "distilgpt2": "distilgpt2"}
# distilgpt2 has 1,024 positions, which the prompt shares with the new tokens.
LONGEST_PROMPTS = {"smollm2": 1000, "distilgpt2": 960}
LLAMA_CPP_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
LLAMA = Path(__file__).parents[1] / "examples" / "llama.yaml"
TEXT = (
    "The river rises in the hills to the north of the town, and on its way to the sea it passes "
    "three mills, two bridges and an old castle. In spring the water is high and brown. "
)


class Generated(NamedTuple):
    tokens: list[int]
    prompt_seconds: float
    token_seconds: float
    """The mean time for each token after the first."""


# Takes a prompt, and how many tokens to generate.
Generator: TypeAlias = Callable[[list[int], int], Generated]
# Takes the next ids of one sequence, and how many it has with them. Returns the last logits.
Step: TypeAlias = Callable[[Any, int], Any]


def generation() -> Iterator[Case]:
    for name, title in TITLES.items():
        path = exports.pretrained(name)
        graph = nnc.load(path)
        pairs = {past: past.replace("past", "present") for past in graph.inputs if "past" in past}
        empty = {
            past: np.zeros((1, graph[past].shape[1], 0, graph[past].shape[3]), "f")
            for past in pairs
        }
        peer = {"ONNX Runtime": _stateless(onnx_runtime(path), empty)}
        plan = graph.compile()
        ours = _stateless(lambda feed, plan=plan: list(plan.run(feed).values()), empty)
        for length in (16, 512):
            yield _case(f"{title}, plan.run", name, length, ours, peer, target=1)
        graph.carry(pairs)
        ours = _in_session(graph.compile())
        for length in (16, LONGEST_PROMPTS[name]):
            yield _case(f"{title}, session", name, length, ours, peer, target=1.2)
    yield from _against_llama_cpp()


def quantized_generation() -> Iterator[LazyCase]:
    """Both sides round their activations to 8 bits. `divergence` compares their answers."""

    @functools.cache
    def ours(weights: Any) -> Generator:
        return _in_session(nnc.quantize(smollm2(), weights, activations="int8").compile())

    def case(weights: str, length: int, times_prompt: bool) -> LazyCase:
        title, target = f"SmolLM2 in {weights}", 1 if times_prompt else 1.1

        def make() -> Case:
            contenders = ours(weights), _llama_cpp(LLAMA_CPP_TYPES[weights])
            return _case(title, "smollm2", length, *contenders, target, times_prompt, exact=False)

        return LazyCase(_name(title, length, times_prompt), make)

    for weights in LLAMA_CPP_TYPES:
        yield from (case(weights, 16, False), case(weights, 512, False), case(weights, 512, True))


def smollm2(**arguments: object) -> nnc.Graph:
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download(exports.PRETRAINED["smollm2"], "model.safetensors")
    return nnc.load(LLAMA, weights=weights, arguments=arguments)


def _against_llama_cpp() -> Iterator[Case]:
    ours, peers = _in_session(smollm2().compile()), _llama_cpp("F16")
    for length in (16, 512):
        yield _case("llama.yaml in bfloat16", "smollm2", length, ours, peers, target=1)
    yield _case("llama.yaml in bfloat16", "smollm2", 512, ours, peers, 1, times_prompt=True)


@functools.cache
def _llama_cpp(kind: str) -> dict[str, Generator]:
    path = llama_peer.gguf_file(exports.PRETRAINED["smollm2"], kind)
    return {
        f"llama.cpp at {kind}{note}": functools.partial(_greedy, llama_peer.load(path, flash))
        for note, flash in (("", False), (", flash attention", True))
    }


def _name(title: str, length: int, times_prompt: bool) -> str:
    return title + (f": a prompt of {length}" if times_prompt else f": a token after {length}")


def _case(
    title: str,
    model: str,
    length: int,
    ours: Generator,
    peers: Mapping[str, Generator],
    target: float,
    times_prompt: bool = False,
    exact: bool = True,
) -> Case:
    title = _name(title, length, times_prompt)
    answers: list[list[int]] = []

    def seconds(generate: Generator) -> float:
        time.sleep(PAUSE_SECONDS)
        prepare.cache_clear()  # so that no round profits from the lengths of an earlier one
        result = generate(_prompt(model, length), 2 if times_prompt else NEW_TOKENS)
        answers.append(result.tokens)
        if exact and result.tokens != answers[0]:
            raise AssertionError(f"{title}: the tokens differ: {answers[0]} and {result.tokens}")
        return result.prompt_seconds if times_prompt else result.token_seconds

    timed = {name: functools.partial(seconds, peer) for name, peer in peers.items()}
    own = functools.partial(seconds, ours)
    return Case(title, own, timed, target=target, unit=Unit.SECONDS, rounds=ROUNDS)


@functools.cache
def _prompt(model: str, length: int) -> list[int]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(exports.PRETRAINED[model], "tokenizer.json"))
    return list(tokenizer.encode(TEXT * (1 + length // 16)).ids[:length])


def _stateless(run: Callable[[Any], list[Any]], empty: Mapping[str, Any]) -> Generator:
    """Feeds each run the KV cache that the one before has returned."""

    def generate(prompt: list[int], count: int) -> Generated:
        cache = dict(empty)

        def step(ids: Any, total: int) -> Any:
            mask = np.ones((1, total), np.int64)
            logits, *present = run({"input_ids": ids, "attention_mask": mask, **cache})
            cache.update(zip(empty, present, strict=True))
            return np.asarray(logits)[0, -1]

        return _greedy(step, prompt, count)

    return generate


def _in_session(plan: nnc.Plan) -> Generator:
    def generate(prompt: list[int], count: int) -> Generated:
        session = plan.session()

        def step(ids: Any, total: int) -> Any:
            feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
            logits = session.run({name: feed[name] for name in plan.inputs})["logits"].numpy()
            return logits.reshape(-1, logits.shape[-1])[-1]

        return _greedy(step, prompt, count)

    return generate


def _greedy(step: Step, prompt: list[int], count: int) -> Generated:
    started = time.perf_counter()
    tokens = [int(step(np.array([prompt]), len(prompt)).argmax())]
    prompted = time.perf_counter()
    while len(tokens) < count:
        tokens.append(int(step(np.array([tokens[-1:]]), len(prompt) + len(tokens)).argmax()))
    return Generated(tokens, prompted - started, (time.perf_counter() - prompted) / (count - 1))

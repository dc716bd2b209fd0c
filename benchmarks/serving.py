"""MiniLM and a voice, on streams of requests whose shapes they have mostly not met before."""

from __future__ import annotations

import functools
import gc
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

import nnc
from benchmarks import exports
from benchmarks.harness import PAUSE_SECONDS, Case, Unit
from benchmarks.models import phonemes, sentences
from benchmarks.runtimes import Feed, Runner, onnx_runtime
from nnc.compiler.preparation import prepare

REQUESTS, SENTENCES, ROUNDS, CLIENTS = 200, 60, 3, 8


class Served(NamedTuple):
    total: float
    latencies: list[float]


def serving() -> Iterator[Case]:
    return drawn(Random(0))


def drawn(rng: Random) -> Iterator[Case]:
    """Batches have 1 to 8 sentences of 8 to 256 tokens. Small ones are likelier, as in traffic."""

    def size(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    feeds = [sentences(size(1, 8), size(8, 256)) for _ in range(REQUESTS)]
    title = f"MiniLM, {REQUESTS} requests"
    rounds = functools.partial(_rounds, exports.minilm(), sentences(2, 7), feeds)
    alone = rounds(clients=1)
    yield _case(f"{title}: total", alone, lambda served: served.total, 1.05)
    yield _case(f"{title}: median", alone, lambda served: np.median(served.latencies))
    yield _case(f"{title}: 99th percentile", alone, lambda x: np.percentile(x.latencies, 99), 1)
    yield _case(f"{title}: total for {CLIENTS} clients", rounds(CLIENTS), lambda x: x.total)


def speech() -> Iterator[Case]:
    return drawn_speech(Random(0))


def drawn_speech(rng: Random) -> Iterator[Case]:
    """No two sentences have the same number of phonemes, so each meets first-seen sizes."""
    feeds = [phonemes(length) for length in rng.sample(range(20, 200), SENTENCES)]
    title = f"Piper, {SENTENCES} first-seen lengths"
    alone = _rounds(exports.piper(), phonemes(15), feeds, clients=1)
    yield _case(f"{title}: total", alone, lambda served: served.total, 1.05)
    yield _case(f"{title}: median", alone, lambda served: np.median(served.latencies), 1.05)
    yield _case(f"{title}: the first ten", alone, lambda served: sum(served.latencies[:10]))


def _rounds(path: Path, first: Feed, feeds: list[Feed], clients: int) -> list[dict[str, Served]]:
    starts = {
        "nnc": lambda: nnc.load(path).compile().run,
        "ONNX Runtime": lambda: onnx_runtime(path),
    }
    _require_agreement(path, feeds[:10])
    return [{n: _serve(starts[n](), first, feeds, clients) for n in starts} for _ in range(ROUNDS)]


def _case(
    name: str,
    rounds: list[dict[str, Served]],
    statistic: Callable[[Served], Any],
    target: float | None = None,
) -> Case:
    best = {
        n: functools.partial(min, [float(statistic(each[n])) for each in rounds]) for n in rounds[0]
    }
    return Case(name, best.pop("nnc"), dict(best), target=target, unit=Unit.SECONDS)


def _serve(run: Runner, first: Feed, feeds: list[Feed], clients: int) -> Served:
    """Times a model that has just been loaded, and has answered only one request."""

    def latency(feed: Feed) -> float:
        started = time.perf_counter()
        run(feed)
        return time.perf_counter() - started

    # No round may profit from an earlier one's lowerings, or from the traces of its plan.
    prepare.cache_clear()
    gc.collect()
    time.sleep(PAUSE_SECONDS)
    run(first)
    with ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        latencies = list(threads.map(latency, feeds))
        return Served(time.perf_counter() - started, latencies)


def _require_agreement(path: Path, feeds: list[Feed]) -> None:
    """A voice magnifies rounding errors, so ONNX Runtime's own spread sets the tolerance."""
    ours, peer, plain = nnc.load(path).compile().run, onnx_runtime(path), onnx_runtime(path, False)
    for feed in feeds:
        (expected,), (unoptimised,) = peer(feed), plain(feed)
        spread = abs(unoptimised - expected).max()
        np.testing.assert_allclose(*ours(feed).values(), expected, atol=max(1e-4, 4 * spread))

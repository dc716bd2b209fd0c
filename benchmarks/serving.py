"""MiniLM on a stream of requests whose shapes it has mostly not met before."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any, NamedTuple

import numpy as np

import nnc
from benchmarks import exports
from benchmarks.harness import PAUSE_SECONDS, Case
from benchmarks.models import sentences
from benchmarks.runtimes import Feed, Runner, onnx_runtime
from nnc.compiler.preparation import prepare

REQUESTS, ROUNDS, CLIENTS = 200, 3, 8


class Served(NamedTuple):
    total: float
    latencies: list[float]


def serving() -> Iterator[Case]:
    return drawn(Random(0))


def drawn(rng: Random) -> Iterator[Case]:
    """Batches have 1 to 8 sentences of 8 to 256 tokens. Small ones are likelier, as in traffic."""

    def size(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    feeds, path = [sentences(size(1, 8), size(8, 256)) for _ in range(REQUESTS)], exports.minilm()
    starts = {
        "nnc": lambda: nnc.load(path).compile().run,
        "ONNX Runtime": lambda: onnx_runtime(path),
    }
    _require_agreement(*(start() for start in starts.values()), feeds[:10])

    def rounds(clients: int) -> list[dict[str, Served]]:
        return [{n: _serve(starts[n](), feeds, clients) for n in starts} for _ in range(ROUNDS)]

    alone = rounds(1)
    yield _case("total", alone, lambda served: served.total, 1.05)
    yield _case("median", alone, lambda served: np.median(served.latencies))
    yield _case("99th percentile", alone, lambda served: np.percentile(served.latencies, 99), 1)
    yield _case(f"total for {CLIENTS} clients", rounds(CLIENTS), lambda served: served.total)


def _case(
    title: str,
    rounds: list[dict[str, Served]],
    statistic: Callable[[Served], Any],
    target: float | None = None,
) -> Case:
    best = {
        n: functools.partial(min, [float(statistic(each[n])) for each in rounds]) for n in rounds[0]
    }
    name = f"MiniLM, {REQUESTS} requests: {title}"
    return Case(name, best.pop("nnc"), dict(best), target=target, returns_seconds=True)


def _serve(run: Runner, feeds: list[Feed], clients: int) -> Served:
    """Times a model that has just been loaded, and has answered only one request."""

    def latency(feed: Feed) -> float:
        started = time.perf_counter()
        run(feed)
        return time.perf_counter() - started

    prepare.cache_clear()  # so that no round profits from the shapes of an earlier one
    time.sleep(PAUSE_SECONDS)
    run(sentences(2, 7))
    with ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        latencies = list(threads.map(latency, feeds))
        return Served(time.perf_counter() - started, latencies)


def _require_agreement(ours: Runner, peer: Runner, feeds: list[Feed]) -> None:
    for feed in feeds:
        np.testing.assert_allclose(*ours(feed).values(), *peer(feed), atol=1e-4)

"""Times the contenders of a case, nnc and its peers, in turns after checking that they agree."""

from __future__ import annotations

import enum
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import nnc
from nnc.core.dtypes import Array

# One library's way to run a case. It returns one or more results that NumPy can read.
Contender: TypeAlias = Callable[[], Any]

ROUNDS = 5
ROUND_SECONDS = 0.08
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.15


class Unit(enum.Enum):
    SECONDS = enum.auto()
    BYTES = enum.auto()
    """Of peak memory."""
    NATS = enum.auto()
    """Of a KL divergence."""


@dataclass
class Case:
    name: str
    ours: Contender
    peers: dict[str, Contender]
    flops: float = 0
    nbytes: float = 0
    target: float | None = None
    """The lowest acceptable ratio."""
    unit: Unit | None = None
    """Set if contenders measure themselves. What they return is then compared instead of time."""
    rounds: int | None = None
    """How many turns each contender takes. By default 1 if it measures itself, and else ROUNDS."""
    tolerance: float | None = 1e-4
    """How far results may differ, in relative norm. None if the peer does different work."""
    attempts: int = 1
    """In how many calls the results get the chance to agree."""
    normalise: Callable[[list[Array]], list[Array]] = list
    """Brings a contender's flattened results into the form in which they are compared."""


class LazyCase(NamedTuple):
    """A case that is costly to set up, and so is made only once its name has been selected."""

    name: str
    make: Callable[[], Case]


@dataclass
class Result:
    case: Case
    seconds: dict[str, float]

    @property
    def best_peer(self) -> str:
        return min(self.case.peers, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return self.seconds[self.best_peer] / self.seconds["nnc"]

    @property
    def missed(self) -> bool:
        return self.case.target is not None and self.ratio < self.case.target


def random(*shape: int, seed: int = 0) -> np.typing.NDArray[np.float32]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def prepared(
    command: nnc.Command,
    inputs: Sequence[Array | None],
    outputs: Sequence[Sequence[int]] | None = None,
) -> Contender:
    """Returns a call of `command` whose output tensors are preallocated."""
    tensors = [None if array is None else nnc.from_numpy(array) for array in inputs]
    results = nnc.cmd_exec(command, tensors) if outputs is None else map(nnc.empty, outputs)
    return functools.partial(nnc.cmd_exec, command, tensors, list(results))


def shape_text(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes))


def random_size(rng: Random, low: int, high: int) -> int:
    """Draws a size log-uniformly, and often rounds it down to a multiple of a power of two."""
    size = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    step = 1 << max(size.bit_length() - 3, 0) if rng.random() < 0.6 else 1
    return max(size // step * step, low)


def measure(case: Case) -> Result:
    """Finds each contender's best round. A round's time is the median of its calls."""
    contenders = {"nnc": case.ours, **case.peers}
    if case.unit:
        turns = [{name: run() for name, run in contenders.items()} for _ in range(case.rounds or 1)]
        return Result(case, {name: min(turn[name] for turn in turns) for name in contenders})
    if case.tolerance is not None:
        _require_agreement(case, case.tolerance)
    seconds = dict.fromkeys(contenders, math.inf)
    for _ in range(case.rounds or ROUNDS):
        for name, contender in contenders.items():
            time.sleep(PAUSE_SECONDS)
            seconds[name] = min(seconds[name], statistics.median(_round(contender)))
    return Result(case, seconds)


def _round(contender: Contender) -> Iterator[float]:
    started = time.perf_counter()
    contender()  # wakes the threads
    repeats = 100 if time.perf_counter() - started < 2e-4 else 1
    deadline = started + ROUND_SECONDS
    while True:
        started = time.perf_counter()
        for _ in range(repeats):
            contender()
        ended = time.perf_counter()
        yield (ended - started) / repeats
        if ended > deadline:
            return


def _require_agreement(case: Case, tolerance: float) -> None:
    for _ in range(case.attempts):
        ours = case.normalise(_arrays(case.ours()))
        errors = {
            name: _difference(ours, case.normalise(_arrays(peer())))
            for name, peer in case.peers.items()
        }
        if not (others := [name for name, error in errors.items() if not error <= tolerance]):
            return
    raise AssertionError(f"{case.name}: nnc and {others[0]} differ by {errors[others[0]]:.1e}")


def _difference(ours: list[Array], theirs: list[Array]) -> float:
    """Returns the largest difference in relative norm, or NaN if any is NaN."""
    errors = [
        np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)
        if found.shape == expected.shape
        else math.inf
        for found, expected in zip(ours, theirs, strict=True)
    ]
    return float(np.max(errors, initial=0))


def _arrays(result: Any) -> list[np.typing.NDArray[np.float64]]:
    parts = (
        result.values()
        if isinstance(result, dict)
        else result
        if isinstance(result, tuple | list)
        else [result]
    )
    hosted = (part.to("cpu") if hasattr(part, "to") else part for part in parts if part is not None)
    return [np.asarray(np.asarray(_readable(part)), np.float64).ravel() for part in hosted]


def _readable(part: Any) -> Any:
    """NumPy has no bfloat16 of its own."""
    if not str(getattr(part, "dtype", "")).endswith("bfloat16"):
        return part
    return nnc.cmd.datatype_conversion("float32")(nnc.from_dlpack(part))

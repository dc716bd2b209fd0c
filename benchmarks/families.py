"""Every family of cases, with the target for its geometric mean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from benchmarks import (
    activations,
    attention,
    chains,
    cores,
    divergence,
    eager,
    fine_tuning,
    footprint,
    generation,
    imported,
    kokoro,
    memory,
    models,
    modules,
    overhead,
    products,
    quantized,
    ranks,
    recurrence,
    serving,
    training,
)
from benchmarks.harness import Case, LazyCase


class Family(NamedTuple):
    listed: Callable[[], Iterator[Case | LazyCase]]
    drawn: Callable[[Random], Iterator[Case | LazyCase]] | None = None
    """Makes cases with random shapes, to show that the speed is not tuned to the listed ones."""
    target: float | None = None


FAMILIES = {
    family.listed.__name__: family
    for family in (
        Family(models.models, models.drawn, 1.35),
        Family(models.held_out, target=1.35),
        Family(cores.cores),
        Family(modules.modules),
        Family(training.training, training.drawn, 1.9),
        Family(training.training_memory),
        Family(fine_tuning.fine_tuning),
        Family(eager.eager, eager.drawn, 1),
        Family(products.convolution, products.drawn_convolutions, 1.8),
        Family(products.gemm, products.drawn_gemms, 1.1),
        Family(memory.reduction, memory.drawn_reductions, 2),
        Family(memory.index_select, memory.drawn_selections, 2),
        Family(overhead.overhead),
        Family(footprint.footprint),
        Family(imported.imported),
        Family(kokoro.kokoro),
        Family(generation.generation),
        Family(quantized.quantized, target=1.2),
        Family(generation.quantized_generation),
        Family(divergence.divergence),
        Family(serving.serving, serving.drawn),
        Family(serving.speech, serving.drawn_speech),
        Family(attention.attention),
        Family(recurrence.recurrence, recurrence.drawn),
        Family(activations.activations),
        Family(memory.batch_norm),
        Family(chains.chains),
        Family(ranks.ranks),
    )
}

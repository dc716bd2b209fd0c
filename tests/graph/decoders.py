"""A small transformer decoder with a KV cache, as exporters write one or with state."""

import nnc
from nnc import cmd
from tests.graph.helpers import noise

HEADS, DEPTH, VOCABULARY = 2, 8, 11
WIDTH = HEADS * DEPTH


def decoder(layers=2, stateful=True):
    """Takes "ids" and returns "logits". Without state, it also takes and returns its cache."""
    graph = nnc.Graph()
    ids = graph.input("ids", ("batch", "length"), "int64")
    declare = graph.add_state if stateful else graph.input
    caches = {
        (layer, part): declare(f"past.{layer}.{part}", ("batch", HEADS, "past", DEPTH))
        for layer in range(layers)
        for part in "kv"
    }

    def weight(name, *shape):
        return graph.parameter(name, noise(*shape, seed=len(graph.parameters)) / 3)

    def heads(x, name):
        projected = graph.add(cmd.gemm(), [x, weight(name, WIDTH, WIDTH)])
        return projected.reshape("batch", "length", HEADS, DEPTH).permute(0, 2, 1, 3)

    def extended(x, layer, part):
        cache = graph.add(cmd.concat(axis=2), [caches[layer, part], heads(x, f"{layer}.{part}")])
        if stateful:
            graph.update(caches[layer, part], cache)
        else:
            graph.output(f"present.{layer}.{part}", cache)
        return cache

    past, length = graph.dimensions["past"], graph.dimensions["length"]
    x = graph.add(cmd.index_select(), [weight("embedding", VOCABULARY, WIDTH), ids])
    x = graph.add(cmd.add(), [x, weight("positions", 400, WIDTH)[past : past + length]])
    attention = cmd.scaled_dot_product_attention(is_causal=True, causal_align="bottom_right")
    for layer in range(layers):
        operands = [heads(x, f"{layer}.q"), extended(x, layer, "k"), extended(x, layer, "v")]
        mixed = graph.add(attention, operands)
        mixed = mixed.permute(0, 2, 1, 3).reshape("batch", "length", WIDTH)
        x = graph.add(cmd.tanh(), [graph.add(cmd.add(), [x, mixed])])
    graph.output("logits", graph.add(cmd.gemm(transpose_b=True), [x, "embedding"]))
    return graph


def cache_pairs(graph):
    return {name: name.replace("past", "present") for name in graph.inputs if "past" in name}

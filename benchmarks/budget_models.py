"""The models whose cost on a GPU is counted. Their weights are never written, so take no memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import nnc
from nnc import cmd

EXAMPLES = Path(__file__).parent.parent / "examples"


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    """Leaves weights and the optimiser's state as pages that were never touched."""
    with (
        mock.patch("nnc.compiler.training.updates.zeros", nnc.empty),
        mock.patch.object(nnc.Tensor, "copy", lambda tensor, _device=None: tensor),
    ):
        yield


def bert_graph(
    make: Callable[[str, tuple[int, ...]], nnc.Tensor],
    layers: int = 12,
    heads: int = 12,
    vocabulary: int = 30522,
) -> nnc.Graph:
    """A BERT classifier with a padding mask and without dropout. `make` gives each weight."""
    graph, width = nnc.Graph(), 64 * heads

    def weight(name: str, *shape: int) -> nnc.Symbol:
        return graph.parameter(name, make(name, shape), copy=False)

    def linear(name: str, x: nnc.Symbol, inputs: int = width, outputs: int = width) -> nnc.Symbol:
        w, bias = weight(f"{name}.weight", outputs, inputs), weight(f"{name}.bias", outputs)
        return cmd.gemm(transpose_b=True)(x, w, bias)

    def norm(name: str, x: nnc.Symbol) -> nnc.Symbol:
        affine = weight(f"{name}.weight", width), weight(f"{name}.bias", width)
        return cmd.layer_norm(epsilon=1e-12)(x, *affine)

    def embedding(name: str, rows: int) -> nnc.Symbol:
        ids = graph.input(name, ("batch", "length"), "int64")
        return cmd.index_select()(weight(f"{name}.weight", rows, width), ids)

    x = embedding("words", vocabulary) + embedding("types", 2) + embedding("positions", 512)
    mask, (batch, length, _) = graph.input("mask", ("batch", "length"), "bool"), x.shape
    x = norm("embeddings", x)
    for layer in range(layers):
        q, k, v = (
            linear(f"{layer}.{name}", x).reshape((batch, length, heads, 64)).permute((0, 2, 1, 3))
            for name in ("query", "key", "value")
        )
        mixed = cmd.scaled_dot_product_attention()(q, k, v, mask[:, None, None])
        mixed = mixed.permute((0, 2, 1, 3)).reshape((batch, length, width))
        x = norm(f"{layer}.attended", linear(f"{layer}.merge", mixed) + x)
        wide = cmd.gelu()(linear(f"{layer}.expand", x, width, 4 * width))
        x = norm(f"{layer}.output", linear(f"{layer}.contract", wide, 4 * width, width) + x)
    graph.output("logits", linear("head", cmd.tanh()(linear("pooler", x[:, 0])), width, 2))
    return graph


def training_step(
    graph: nnc.Graph, optimizer: nnc.Command, device: str = "cpu", backend: str | None = None
) -> nnc.Plan:
    labels = graph.input("labels", ("batch",), "int64")
    loss = graph.add(cmd.softmax_crossentropy(), [graph.outputs["logits"], labels])
    return graph.minimize(loss, optimizer).compile(device, loss, backend=backend)


def _bert_base() -> nnc.Graph:
    return bert_graph(lambda _, shape: nnc.empty(shape, "bfloat16"))


@_without_values()
def bert() -> nnc.Plan:
    return _bert_base().compile(optimize=False)


@_without_values()
def bert_step() -> nnc.Plan:
    return training_step(_bert_base(), cmd.adamw(rate=1e-4))


@_without_values()
def resnet_step() -> nnc.Plan:
    shapes: dict[str, tuple[int, ...]] = {"fc.weight": (1000, 2048), "fc.bias": (1000,)}

    def conv_bn(conv: str, bn: str, inputs: int, outputs: int, kernel: int) -> None:
        shapes[f"{conv}.weight"] = outputs, inputs, kernel, kernel
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{bn}.{part}"] = (outputs,)

    conv_bn("conv1", "bn1", 3, channels := 64, 7)
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            name, width = f"layer{stage + 1}.{block}", 64 << stage
            if block == 0:
                conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", channels, 4 * width, 1)
            sides = itertools.pairwise((channels, width, width, channels := 4 * width))
            for number, (inputs, outputs) in enumerate(sides, 1):
                conv_bn(
                    f"{name}.conv{number}",
                    f"{name}.bn{number}",
                    inputs,
                    outputs,
                    3 if number == 2 else 1,
                )
    weights = {name: nnc.empty(shape) for name, shape in shapes.items()}
    graph = nnc.load(EXAMPLES / "resnet50.yaml", weights=weights)
    return training_step(graph, cmd.sgd(0.1, momentum=0.9, decay=1e-4))


def llama_shapes(
    layers: int = 30, heads: int = 9, kv_heads: int = 3, hidden: int = 1536, vocabulary: int = 49152
) -> dict[str, tuple[int, ...]]:
    """The weights of examples/llama.yaml, by default with the sizes of SmolLM2-135M."""
    width, kv_width = 64 * heads, 64 * kv_heads
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (vocabulary, width), "norm": (width,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


@_without_values()
def smollm2() -> nnc.Plan:
    weights = {name: nnc.empty(shape, "bfloat16") for name, shape in llama_shapes().items()}
    return nnc.load(EXAMPLES / "llama.yaml", weights=weights).compile(optimize=False)

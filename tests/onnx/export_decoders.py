"""Rewrites decoders/: small language models, with the inputs that Hugging Face Optimum gives them.

Some come from transformers. Others are written out here, to build their masks and rotary tables in
the ways that its earlier releases did. Run `python -m tests.onnx.export_decoders` with the
`benchmark` extra installed.
"""

import sys
import tempfile
from pathlib import Path

import onnx
import torch
from torch import nn

from benchmarks import exports

FOLDER = Path(__file__).with_name("decoders")
LAYERS, HEADS, DEPTH, WORDS, POSITIONS = 2, 2, 8, 50, 32
WIDTH, LOWEST = HEADS * DEPTH, torch.finfo(torch.float32).min


class Layer(nn.Module):
    def __init__(self, key_heads):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.projections = nn.ModuleList(
            nn.Linear(WIDTH, heads * DEPTH) for heads in (HEADS, key_heads, key_heads)
        )

    def heads(self, x):
        x = self.norm(x)
        return [p(x).view(*x.shape[:2], -1, DEPTH).transpose(1, 2) for p in self.projections]

    def joined(self, weights, v):
        y = weights.softmax(-1, dtype=torch.float32) @ v
        return self.out(y.transpose(1, 2).reshape(y.shape[0], y.shape[2], WIDTH))


class Decoder(nn.Module):
    key_heads = HEADS

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Layer(self.key_heads) for _ in range(LAYERS))

    def forward(self, ids, mask, positions, *past):
        x, present = self.embed(ids, positions), []
        mask = self.mask(mask, ids.shape[1], past[0].shape[2])
        for layer, old_k, old_v in zip(self.layers, past[::2], past[1::2], strict=True):
            q, k, v = layer.heads(x)
            q, k = (self.rotate(each, positions, old_k.shape[2] + k.shape[2]) for each in (q, k))
            present += [torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)]
            k, v = map(self.repeat, present[-2:])
            x = x + layer.joined(self.hide(q @ k.transpose(2, 3) / DEPTH**0.5, mask), v)
        return self.head(x), *present

    def embed(self, ids, positions):
        return self.words(ids)

    def rotate(self, x, positions, total):
        return x

    def repeat(self, x):
        if self.key_heads == HEADS:
            return x
        batch, heads, total, _ = x.shape
        x = x[:, :, None].expand(batch, heads, HEADS // self.key_heads, total, DEPTH)
        return x.reshape(batch, HEADS, total, DEPTH)


class SlicedBuffer(Decoder):
    """As GPT-2 was: each layer slices a triangular buffer by sizes, and adds the padding mask."""

    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(POSITIONS, WIDTH)
        self.register_buffer("seen", torch.ones(1, 1, POSITIONS, POSITIONS).tril().bool())

    def embed(self, ids, positions):
        return self.words(ids) + self.places(positions)

    def mask(self, mask, length, past):
        return (1 - mask.view(mask.shape[0], -1)[:, None, None].float()) * LOWEST

    def hide(self, scores, mask):
        length, total = scores.shape[2:]
        seen = self.seen[:, :, total - length : total, :total]
        return torch.where(seen, scores, torch.full([], LOWEST)) + mask


class CachedTables(Decoder):
    """As Llama was at first: stored sines, and a causal mask with zeros put in front of it."""

    key_heads = 1

    def __init__(self):
        super().__init__()
        angles = torch.arange(POSITIONS)[:, None] * 100 ** (-torch.arange(0, DEPTH, 2) / DEPTH)
        self.register_buffer("cos", angles.repeat(1, 2).cos(), persistent=False)
        self.register_buffer("sin", angles.repeat(1, 2).sin(), persistent=False)

    def rotate(self, x, positions, total):
        cos, sin = (table[:total][positions].unsqueeze(1) for table in (self.cos, self.sin))
        half = x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    def mask(self, mask, length, past):
        batch, index = mask.shape[0], torch.arange(length)
        square = torch.full((length, length), LOWEST)
        square = square.masked_fill(index < (index + 1).view(length, 1), 0)
        causal = torch.cat([torch.zeros(length, past), square], -1)
        causal = causal[None, None].expand(batch, 1, length, length + past)
        padding = 1 - mask[:, None, None].expand(batch, 1, length, mask.shape[1]).float()
        return causal.masked_fill(padding.masked_fill(padding.bool(), LOWEST).bool(), LOWEST)

    def hide(self, scores, mask):
        return scores + mask


class UpperTriangle(CachedTables):
    """As Llama was later: Trilu, padding assigned to a slice, and a slice in each layer."""

    def mask(self, mask, length, past):
        batch, total = mask.shape
        causal = torch.full((length, total), LOWEST).triu(1)
        causal = causal * (torch.arange(total) > torch.arange(past, past + length)[:, None])
        causal = causal[None, None].expand(batch, 1, -1, -1).clone()
        is_padding = causal[..., :total] + mask[:, None, None] == 0
        causal[..., :total] = causal[..., :total].masked_fill(is_padding, LOWEST)
        return causal

    def hide(self, scores, mask):
        return scores + mask[..., : scores.shape[-1]]


def from_transformers(family, key_heads=HEADS, **settings):
    from transformers import DynamicCache

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    sizes |= {"vocab_size": WORDS, "max_position_embeddings": POSITIONS}
    model = exports._transformer(family, "ForCausalLM", "eager", **sizes, **settings)

    def step(ids, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)[0]
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    network = exports._FlatSignature(model, step)
    network.key_heads = key_heads
    return network


NETWORKS = {
    "sliced-buffer-script": SlicedBuffer,
    "cached-tables-script": CachedTables,
    "upper-triangle-script": UpperTriangle,
    "gptj-script": lambda: from_transformers("GPTJ", rotary_dim=4, n_inner=8),
    "gptj-dynamo": lambda: from_transformers("GPTJ", rotary_dim=4, n_inner=8),
    "neox-script": lambda: from_transformers("GPTNeoX", rotary_pct=0.5, intermediate_size=8),
    "qwen3-script": lambda: from_transformers(
        "Qwen3", 1, num_key_value_heads=1, head_dim=DEPTH, intermediate_size=8
    ),
}


def subject(network, total):
    parts = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    past = {f"past_key_values.{p}": torch.randn(2, network.key_heads, 5, DEPTH) for p in parts}
    example = {
        "input_ids": torch.arange(6).view(2, 3),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
    }
    lengths = "sequence_length", total, "sequence_length"
    named = {name: {0: "batch_size", 1: n} for name, n in zip(example, lengths, strict=True)}
    named |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in past}
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    return exports.Subject(network, example | past, named, outputs)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or NETWORKS:
        torch.manual_seed(0)
        exporter = name.rpartition("-")[2]
        total = "past_sequence_length + 1" if exporter == "script" else "total_length"
        with tempfile.TemporaryDirectory() as draft:
            exports.export(subject(NETWORKS[name](), total), exporter, Path(draft, "model.onnx"))
            model = onnx.load(Path(draft, "model.onnx"))
        for message in (model.graph, *model.graph.node):
            del message.metadata_props[:]  # stack traces, which would be most of the file
        onnx.save(model, FOLDER / f"{name}.onnx")

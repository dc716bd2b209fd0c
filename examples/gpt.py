"""Train a character-level GPT on a text file, by default nnc's manual, and sample from it."""

import argparse
import sys
from pathlib import Path

import numpy as np

import nnc
from nnc import cmd, nn

MANUAL = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: nnc.Tensor) -> nnc.Tensor:
        h = self.norm(x)
        x = x + self.attention(h, h, h, need_weights=False, is_causal=True)[0]
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, context: int = 64, width: int = 128, heads: int = 4, layers: int = 4
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids: nnc.Tensor) -> nnc.Tensor:
        return self.head(self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]]))

    def loss(self, windows: nnc.Tensor) -> nnc.Tensor:
        return cmd.softmax_crossentropy()(self(windows[:, :-1]), windows[:, 1:])

    def sample(self, ids: list[int], count: int, temperature: float = 0.7) -> list[int]:
        for _ in range(count):
            logits = self(nnc.tensor([ids[-self.context :]]))[0, -1] / temperature
            ids = [*ids, nnc.random.categorical(logits=logits).item()]
        return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=MANUAL, help="text in UTF-8")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=400, help="how many characters to sample")
    arguments = parser.parse_args()
    try:
        text = "".join(path.read_text("utf-8-sig") for path in arguments.files)
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read the text: {error}")
    alphabet, ids = np.unique([*map(ord, text)], return_inverse=True)

    nnc.seed(0)
    model, random = GPT(len(alphabet)), np.random.default_rng(0)
    if len(ids) <= model.context:
        sys.exit(f"the text must have more than {model.context} characters")
    windows = np.lib.stride_tricks.sliding_window_view(ids, model.context + 1)
    optimizer = nnc.Optimizer(model, cmd.adamw(rate=2e-3), clip_norm=1)
    for step in range(1, arguments.steps + 1):
        batch = nnc.tensor(random.choice(windows, arguments.batch_size))
        loss, gradients = nnc.value_and_grad(GPT.loss)(model, batch)
        optimizer.step(gradients)
        if step % 100 == 0 or step in (1, arguments.steps):
            print(f"step {step}: loss {loss.item():.3f}")
    print("".join(map(chr, alphabet[model.sample(ids[:1].tolist(), arguments.length)])))


if __name__ == "__main__":
    main()

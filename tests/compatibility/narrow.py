"""Graph files that train in 16 bits, whose optimiser state was 16 bits wide too in old releases.

With a release's package, `python narrow.py FOLDER` stores the checkpoint after the first epoch of
each, and the log of the whole run.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from nnc.cli import main

DTYPES = ("float16", "bfloat16")
TEXT = """nnc: 1
inputs:
  x: {shape: [batch, 4], dtype: DTYPE}
parameters:
  w: {shape: [4, 4], dtype: DTYPE, init: xavier}
  scale: {shape: [4], dtype: DTYPE, init: 1}
  shift: {shape: [4], dtype: DTYPE, init: 0}
  mean: {shape: [4], dtype: DTYPE, init: 0}
  variance: {shape: [4], dtype: DTYPE, init: 1}
nodes:
  - {cmd: gemm, in: [x, w]}
  - {cmd: batch_norm, in: [^, scale, shift, mean, variance], out: y}
outputs: [y]
train:
  nodes:
    - {cmd: mse, in: [y, x]}
  data: data.npz
  epochs: EPOCHS
  batch_size: 8
  optimizer: {cmd: adam, rate: 0.02}
"""


def train(folder, dtype, epochs):
    """Runs `nnc train` into the folder `out` of `folder`, and returns its status."""
    x = np.sin(1.7 * np.arange(128) ** 1.3).reshape(32, 4)
    np.savez(folder / "data.npz", x=np.round(16 * x).astype(np.float32) / 16)
    (folder / "g.yaml").write_text(TEXT.replace("DTYPE", dtype).replace("EPOCHS", str(epochs)))
    return main(["train", str(folder / "g.yaml"), "--output", str(folder / "out")])


if __name__ == "__main__":
    for dtype in DTYPES:
        with tempfile.TemporaryDirectory() as name:
            folder, stem = Path(name), Path(sys.argv[1], f"narrow-{dtype}")
            assert train(folder, dtype, 1) == 0
            shutil.copy(folder / "out/checkpoint.safetensors", stem.with_suffix(".safetensors"))
            assert train(folder, dtype, 3) == 0
            shutil.copy(folder / "out/log.csv", stem.with_suffix(".csv"))

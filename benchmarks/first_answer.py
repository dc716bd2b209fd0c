"""Loads a model in a fresh process, and prints what its first answer has cost.

    python -m benchmarks.first_answer nnc|onnxruntime MODEL THREADS INPUTS.npz ANSWER.npy

The clock starts before the first library is imported. Memory is read from the process.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any


def _with_nnc(path: str, threads: int, feed: dict[str, Any]) -> tuple[object, Any]:
    import nnc

    nnc.set_num_threads(threads)
    plan = nnc.load(path).compile()
    return plan, next(iter(plan.run(feed).values())).numpy()


def _with_onnxruntime(path: str, threads: int, feed: dict[str, Any]) -> tuple[object, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session, session.run(None, feed)[0]


def main(runtime: str, path: str, threads: str, inputs: str, output: str) -> None:
    started = time.perf_counter()
    import numpy as np

    run = {"nnc": _with_nnc, "onnxruntime": _with_onnxruntime}[runtime]
    _model, answer = run(path, int(threads), dict(np.load(inputs)))
    seconds = time.perf_counter() - started
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    resident, peak = (1024 * int(status[key].split()[0]) for key in ("VmRSS", "VmHWM"))
    print(json.dumps({"seconds": seconds, "resident": resident, "peak": peak}))
    np.save(output, answer)


if __name__ == "__main__":
    main(*sys.argv[1:])

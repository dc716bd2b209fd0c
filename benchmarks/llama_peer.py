"""llama.cpp as a peer, on a Llama checkpoint that is converted to GGUF.

pip compiles llama-cpp-python for the machine's own processor. A prebuilt llama.cpp may lack its
vector instructions, and can then be five times as slow.
"""

from __future__ import annotations

import ctypes
import functools
import json
import subprocess
import sys
import tarfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import nnc
from benchmarks.exports import saved_once
from nnc.backends.cpu.library import is_held_back


def gguf_file(repository: str, kind: str) -> Path:
    """Returns the path of the checkpoint as F16, or as a type that llama.cpp quantises that to."""

    def quantize(path: Path) -> None:
        library = _library()
        settings = library.llama_model_quantize_default_params()
        settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{kind}")
        source = bytes(gguf_file(repository, "F16"))
        if library.llama_model_quantize(source, bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {repository} to {kind}")

    save = functools.partial(_convert, repository) if kind == "F16" else quantize
    return saved_once(f"{repository.replace('/', '-')}-{kind}", save, "model.gguf")


def load(path: Path, flash_attention: bool) -> Callable[[Any, int], Any]:
    """Returns a function that takes the next ids and the length with them, and returns logits."""
    model = _model(path, n_ctx=2048, flash_attn=flash_attention)

    def step(ids: Any, total: int) -> Any:
        if total == ids.size:
            model.reset()
        model.eval(ids[0].tolist())
        logits = _library().llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),))

    return step


def all_logits(path: Path, ids: Any) -> Any:
    """Returns the logits at every position of each row of `ids`."""
    model, logits = _model(path, n_ctx=512, logits_all=True), []
    for row in ids:
        model.reset()
        model.eval(row.tolist())
        logits.append(model.scores[: len(row)].copy())
    return np.stack(logits)


def _model(path: Path, **options: Any) -> Any:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), nnc.get_num_threads())
    return _library().Llama(str(path), verbose=False, **threads, **options)


@functools.cache
def _library() -> Any:
    """llama.cpp has its instruction set compiled in, so holding it to AVX2 takes another build.

    Only the library of its kernels is built again. Loaded first, that stands in for the usual one.
    """
    if is_held_back():
        version = metadata.version("llama-cpp-python")
        build = functools.partial(_build_for_avx2, version)
        ctypes.CDLL(saved_once(f"ggml-{version}-avx2", build, "libggml-cpu.so"))
    import llama_cpp

    return llama_cpp


def _build_for_avx2(version: str, path: Path) -> None:
    folder = path.parent
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*download, f"llama-cpp-python=={version}"], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    source = next(folder.glob("*/vendor/llama.cpp"))
    options = [
        *("-DGGML_NATIVE=OFF", "-DGGML_AVX2=ON", "-DLLAMA_BUILD_COMMON=OFF"),
        "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    ]
    subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "ggml-cpu", "-j2"], check=True)
    for library in (folder / "bin").iterdir():
        library.rename(folder / library.name)


def _convert(repository: str, path: Path) -> None:
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, tokenizer = (
        json.loads(Path(hf_hub_download(repository, name)).read_bytes())
        for name in ("config.json", "tokenizer.json")
    )
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(tokenizer["model"]["merges"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    depth = config["hidden_size"] // heads
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, where transformers pairs the two halves.
            tensor = tensor.unflatten(0, (-1, 2, depth // 2)).transpose(1, 2).flatten(0, 2)
        values = tensor.float() if tensor.ndim == 1 else tensor.half()
        writer.add_tensor(names.get_name(name, [".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

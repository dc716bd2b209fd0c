"""llama.cpp as a peer: converts a Llama checkpoint to GGUF at F16, and runs its server."""

from __future__ import annotations

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nnc

SERVER = "llama-server"


def is_installed() -> bool:
    return shutil.which(SERVER) is not None


@contextlib.contextmanager
def serving(
    repository: str, cache: Path
) -> Iterator[Callable[[list[int], int], tuple[list[int], float, float]]]:
    """Yields a function that completes a prompt greedily, and returns the server's own timings.

    Those are the seconds for the prompt, and for each token after the first.
    """
    model = cache / f"{repository.replace('/', '-')}-f16.gguf"
    if not model.exists():
        cache.mkdir(parents=True, exist_ok=True)
        _convert(repository, draft := model.with_suffix(".partial"))
        draft.rename(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--threads", nnc.get_num_threads(), "--ctx-size", 2048, "--parallel", 1]
    command = [SERVER, "--model", model, "--host", "127.0.0.1", "--port", port, *options]

    def request(path: str, body: object = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    def complete(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        greedy = {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False, "return_tokens": True}
        answer = request("/completion", {"prompt": prompt, "n_predict": count, **greedy})
        timings = answer["timings"]
        each = timings["predicted_ms"] / (timings["predicted_n"] - 1)
        return answer["tokens"], timings["prompt_ms"] / 1e3, each / 1e3

    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError):
                    if request("/health").get("status") == "ok":
                        break
                time.sleep(0.1)
            yield complete
        finally:
            server.terminate()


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

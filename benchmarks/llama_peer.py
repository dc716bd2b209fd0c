"""llama.cpp as a peer, on a Llama checkpoint that is converted to GGUF at F16.

pip compiles llama-cpp-python for the machine's own processor. A prebuilt llama.cpp may lack its
vector instructions, and can then be five times as slow.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nnc


def load(repository: str, cache: Path, flash_attention: bool) -> Callable[[Any, int], Any]:
    """Returns a function that takes the next ids and the length with them, and returns logits."""
    import llama_cpp

    path = cache / f"{repository.replace('/', '-')}-f16.gguf"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        _convert(repository, draft := path.with_suffix(".partial"))
        draft.rename(path)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), nnc.get_num_threads())
    model = llama_cpp.Llama(
        str(path), n_ctx=2048, flash_attn=flash_attention, verbose=False, **threads
    )

    def step(ids: Any, total: int) -> Any:
        if total == ids.size:
            model.reset()
        model.eval(ids[0].tolist())
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),))

    return step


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

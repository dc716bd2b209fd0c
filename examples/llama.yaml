# A Llama decoder that reads a Hugging Face checkpoint or a GGUF file as it is. The defaults are the
# sizes of HuggingFaceTB/SmolLM2-135M-Instruct, and chat.py shows how to generate text with it.
nnc: 1
arguments:                          # In config.json:
  layers: 30                        # num_hidden_layers
  width: 576                        # hidden_size
  heads: 9                          # num_attention_heads
  kv_heads: 3                       # num_key_value_heads
  depth: $width // $heads           # head_dim
  base: 100000                      # rope_theta
  epsilon: 1e-5                     # rms_norm_eps
  head: model.embed_tokens          # lm_head, if tie_word_embeddings is false
  positions: -1                     # Those to give logits for. Training needs ":", which is all.
compute_dtype: float32              # The weights stay as they are stored, such as in bfloat16.
inputs:
  input_ids: {shape: [batch, length], dtype: int64}

blocks:
  linear:
    nodes:
      - {cmd: gemm, in: [x, weight], transpose_b: true}
  norm:
    nodes:
      - {cmd: rmsnorm, in: [x, weight], epsilon: $epsilon}
  heads:                            # Projects to [batch, count, length, depth].
    arguments: [count]
    nodes:
      - {block: linear}
      - {view: reshape, shape: [batch, length, $count, $depth]}
      - {view: permute, axes: [0, 2, 1, 3]}
  attention:
    states:                         # The KV cache. `past` counts the tokens of earlier runs.
      keys: {shape: [batch, $kv_heads, past, $depth], update: k}
      values: {shape: [batch, $kv_heads, past, $depth], update: v}
    nodes:
      - {block: heads, name: q_proj, in: x, count: $heads}
      - {cmd: rotary_embedding, out: q, base: $base, offset: past}
      - {block: heads, name: k_proj, in: x, count: $kv_heads}
      - {cmd: rotary_embedding, base: $base, offset: past}
      - {cmd: concat, in: [keys, ^], out: k, axis: 2}
      - {block: heads, name: v_proj, in: x, count: $kv_heads}
      - {cmd: concat, in: [values, ^], out: v, axis: 2}
      - {cmd: scaled_dot_product_attention, in: [q, k, v], is_causal: true, causal_align: bottom_right}
      - {view: permute, axes: [0, 2, 1, 3]}
      - {view: reshape, shape: [batch, length, $heads * $depth]}
      - {block: linear, name: o_proj}
  layer:
    nodes:
      - {block: norm, name: input_layernorm}
      - {block: attention, name: self_attn}
      - {cmd: add, in: [^, x], out: attended}
      - {block: norm, name: post_attention_layernorm, out: normed}
      - {block: linear, name: mlp.gate_proj}
      - {cmd: swish, out: gate}
      - {block: linear, name: mlp.up_proj, in: normed}
      - {cmd: mul, in: [gate, ^]}
      - {block: linear, name: mlp.down_proj}
      - {cmd: add, in: [^, attended]}

nodes:
  - {cmd: index_select, in: [model.embed_tokens.weight, input_ids]}
  - {block: layer, name: model.layers, repeat: $layers}
  - {view: slice, index: ":, $positions"}
  - {block: norm, name: model.norm}
  - {cmd: gemm, in: [^, $head.weight], out: logits, transpose_b: true}
outputs: [logits]

# Whisper, from 30 seconds of sound to tokens: the spectrogram, the encoder and the decoding loop.
# It reads a Hugging Face checkpoint as it is. The defaults are the sizes of openai/whisper-tiny,
# and transcribe.py shows how to use it.
nnc: 1
arguments:                          # In config.json:
  layers: 4                         # encoder_layers and decoder_layers
  width: 384                        # d_model
  heads: 6                          # encoder_attention_heads and decoder_attention_heads
  depth: $width // $heads
  most_tokens: 448                  # max_target_positions
  end: 50257                        # eos_token_id
inputs:
  sound: {shape: [480000]}          # At 16 kHz.
  filters: {shape: [80, 201]}       # The share of each frequency in each mel band.
  # The tokens that may come first, second and so on. The last row holds for all the later ones.
  allowed: {shape: [rules, vocabulary], dtype: bool}
constants:
  start: {data: [50258]}            # decoder_start_token_id
  zero: {data: [0]}

blocks:
  spectrogram:                      # Frames of 25 ms, every 10 ms.
    nodes:
      - {cmd: arange, in: [], out: {shape: [400]}, step: "div(3.141592653589793, 400)"}
      - {cmd: sin, out: root}
      - {cmd: mul, in: [root, root], out: window}
      - {cmd: pad, in: x, padding: [[200, 200]], mode: reflect}
      - {view: strided, shape: [3000, 400], strides: [160, 1]}
      - {cmd: mul, in: [^, window]}
      - {view: slice, index: "..., None"}
      - {cmd: dft, onesided: true, out: spectrum}
      - {cmd: mul, in: [spectrum, spectrum]}
      - {cmd: reduce_sum, axis: -1, keepdims: false}
      - {cmd: gemm, in: [/filters, ^], transpose_b: true}
      - {cmd: clamp, min: 1e-10}
      - {cmd: ewlog}
      - {cmd: mul, in: [^, "div(1, log(10))"], out: level}
      - {cmd: reduce_max}
      - {cmd: sub, in: [^, 8]}      # Nothing is more than 80 dB below the peak.
      - {cmd: max, in: [^, level]}
      - {cmd: add, in: [^, 4]}
      - {cmd: mul, in: [^, 0.25]}

  linear:
    nodes: [{cmd: gemm, in: [x, weight, bias], transpose_b: true}]
  keys:
    nodes: [{cmd: gemm, in: [x, k_proj.weight], transpose_b: true}]
  norm:
    nodes: [{cmd: layer_norm, in: [x, weight, bias]}]
  heads:                            # From [length, width] to [1, heads, length, depth].
    nodes:
      - {view: reshape, shape: [1, -1, $heads, $depth]}
      - {view: permute, axes: [0, 2, 1, 3]}
  output:
    nodes:
      - {view: permute, axes: [0, 2, 1, 3]}
      - {view: reshape, shape: [-1, $width]}
      - {block: linear, name: out_proj}
  project:
    inputs: [x, source]
    nodes:
      - {block: linear, name: q_proj, in: x}
      - {block: heads, out: q}
      - {block: keys, in: source}
      - {block: heads, out: k}
      - {block: linear, name: v_proj, in: source}
      - {block: heads, out: v}
    outputs: [q, k, v]
  attention:
    inputs: [x, source]
    nodes:
      - {block: project, in: [x, source], out: [q, k, v]}
      - {cmd: scaled_dot_product_attention, in: [q, k, v]}
      - {block: output}
  cached_attention:                 # Writes one token's key and value into the cache, in place.
    arguments: [layer]
    inputs: [x, cache, places, seen]
    nodes:
      - {block: project, in: [x, x], out: [q, k, v]}
      - {cmd: concat, in: [k, v], axis: 0}
      - {view: reshape, shape: [2, $heads, $depth], out: pair}
      - {cmd: add, in: [places, 2 * $layer * $most_tokens]}
      - {cmd: scatter_nd, in: [cache, ^, pair], out: written}
      - {view: reshape, shape: [$layers, 2, $most_tokens, $width], out: table}
      - {view: slice, in: table, index: "$layer, 0"}
      - {block: heads, out: past_keys}
      - {view: slice, in: table, index: "$layer, 1"}
      - {block: heads, out: past_values}
      - {cmd: scaled_dot_product_attention, in: [q, past_keys, past_values, seen]}
      - {block: output}
    outputs: [^, written]
  feed_forward:
    nodes:
      - {block: norm, name: final_layer_norm}
      - {block: linear, name: fc1}
      - {cmd: gelu}
      - {block: linear, name: fc2}
      - {cmd: add, in: [^, x]}

  encoder_layer:
    nodes:
      - {block: norm, name: self_attn_layer_norm, out: normed}
      - {block: attention, name: self_attn, in: [normed, normed]}
      - {cmd: add, in: [^, x]}
      - {block: feed_forward}
  encoder:
    nodes:
      - {view: slice, index: None}
      - {cmd: convolution, in: [^, conv1.weight, conv1.bias], padding: 1}
      - {cmd: gelu}
      - {cmd: convolution, in: [^, conv2.weight, conv2.bias], padding: 1, stride: 2}
      - {cmd: gelu}
      - {view: slice, index: "0"}
      - {view: permute, axes: [1, 0]}
      - {cmd: add, in: [^, embed_positions.weight]}
      - {block: encoder_layer, name: layers, repeat: $layers}
      - {block: norm, name: layer_norm}

  decoder_layer:
    inputs: [x, cache, places, seen]
    nodes:
      - {block: norm, name: self_attn_layer_norm, in: x}
      - {block: cached_attention, name: self_attn, layer: $index, in: [^, cache, places, seen], out: [attended, written]}
      - {cmd: add, in: [attended, x], out: read}
      - {block: norm, name: encoder_attn_layer_norm}
      # The keys and values of the sound are the same in every round, so a plan computes them once.
      - {block: attention, name: encoder_attn, in: [^, /encoded]}
      - {cmd: add, in: [^, read]}
      - {block: feed_forward}
    outputs: [^, written]
  step:
    inputs: [token, position, cache]
    nodes:
      - {cmd: arange, in: [], out: {shape: [$most_tokens], dtype: int64}}
      - {cmd: less_equal, in: [^, position], out: seen}
      - {cmd: arange, in: [], out: {shape: [2], dtype: int64}, step: $most_tokens}
      - {cmd: add, in: [^, position]}
      - {view: slice, index: ":, None", out: places}
      - {cmd: index_select, in: [embed_tokens.weight, token], out: embedded}
      - {cmd: index_select, in: [embed_positions.weight, position]}
      - {cmd: add, in: [^, embedded]}
      - {block: decoder_layer, name: layers, repeat: $layers, in: [^, cache, places, seen], out: [h, written]}
      - {block: norm, name: layer_norm, in: h}
      - {cmd: gemm, in: [^, embed_tokens.weight], transpose_b: true, out: logits}
      - {cmd: min, in: [position, /last_rule]}
      - {cmd: index_select, in: [/allowed, ^]}
      - {cmd: where, in: [^, logits, -inf]}
      - {cmd: argmax, axis: 1, keepdims: false, out: chosen}
      - {cmd: add, in: [position, 1], out: later}
    outputs: [chosen, later, written]
    collect: [chosen]
  goes_on:
    inputs: [token, position, cache]
    nodes: [{cmd: not_equal, in: [token, $end]}]

nodes:
  - {block: spectrogram, in: sound, out: features}
  - {block: encoder, name: model.encoder, out: encoded}
  - {cmd: set, in: [], value: rules - 1, out: {name: last_rule, shape: [], dtype: int64}}
  - {cmd: set, in: [], out: {name: empty, shape: [2 * $layers * $most_tokens, $heads, $depth]}}
  - while: goes_on
    do: {block: step, name: model.decoder}
    max_rounds: $most_tokens
    in: [start, zero, empty]
    out: [last, count, full, tokens]
outputs: [tokens, count]            # Only the first `count` tokens were decoded.

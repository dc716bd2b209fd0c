"""Exports a function as an ONNX model.

1. `exporter` hands each node to its converter in `commands/`, and collects what has no ONNX form.
   `converter` says how to write one.
2. `emitter` holds the operators that the converters add. It casts around the dtypes that ONNX
   Runtime lacks, which `kernels` lists. `sizes` computes the size expressions.
3. `opsets` finds the opset that the live operators need. For a later one, all this is repeated.
4. `serialisation` names the values, and makes the protobuf messages.
5. `model_writer` writes those, and then streams the weights, of which it holds one at a time.
"""

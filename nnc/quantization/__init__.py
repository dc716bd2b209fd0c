"""Post-training quantisation: `nnc.quantize`, and the report that compares its result.

`weights` finds the weights and how products read them, and `rounding` turns each into codes.
`activations` puts nodes that quantise before the products, with ranges from `calibration`. The
result is an ordinary graph in QDQ form: `dequantize` nodes feed ordinary products, and the compiler
fuses the two.
"""

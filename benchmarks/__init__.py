"""Benchmarks that compare nnc with other libraries. Run `python -m benchmarks --help`."""

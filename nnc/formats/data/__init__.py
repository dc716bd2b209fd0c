"""Data files: arrays, CSV tables and pictures, as NumPy arrays."""

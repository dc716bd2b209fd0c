"""Reads data files into NumPy arrays: npy, npz, safetensors, CSV and images."""

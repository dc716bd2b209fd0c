"""Runs executables: their inputs, packed weights, the parameter store and training state."""

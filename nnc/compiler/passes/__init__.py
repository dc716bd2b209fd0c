"""Optimisation passes. Each takes a function and returns a new one, in linear time."""

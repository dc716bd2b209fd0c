"""Automatic differentiation of functions, in reverse and in forward mode."""

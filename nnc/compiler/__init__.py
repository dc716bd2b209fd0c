"""Turns functions into executables: optimisation, differentiation, scheduling and the arena."""

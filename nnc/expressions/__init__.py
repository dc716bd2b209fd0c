"""Operators and functions that compute at once on tensors, and add nodes on symbols.

Each is written once, in terms of `dispatch.apply`. The modules are imported on first use.
"""

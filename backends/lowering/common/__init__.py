"""Helpers that the lowerings of several families share. Nothing here registers a lowering."""

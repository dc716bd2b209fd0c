"""Helpers that the definitions of several families share. Nothing here registers a command."""

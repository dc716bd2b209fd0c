"""Limits on a graph file, so that a short one cannot ask for unbounded time or memory."""

FILE_BYTES = 64 * 2**20
NESTING = 32
"""The depth of nested lists and mappings."""
VALUES = 8_000_000
"""The number of scalars, lists and mappings, after expanding aliases, blocks and repeats."""
NODES = 1_000_000
"""The number of nodes and block calls, after expanding blocks and repeats."""
BLOCK_DEPTH = 16
"""The depth of nested block calls."""
TEMPLATE_CHARACTERS = 1024
"""The length of a text with a block's arguments substituted, and of a block call's name."""
PIXELS = 2 * 89_478_485
"""The size of a resized image. Pillow refuses to open a larger file."""

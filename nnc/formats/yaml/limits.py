"""Bounds on a graph file, so that a short one cannot ask for endless time or memory."""

FILE_BYTES = 64 * 2**20
NESTING = 32
"""Lists and mappings inside one another."""
VALUES = 8_000_000
"""Scalars, lists and mappings, once aliases, blocks and repeats are written out."""
NODES = 1_000_000
"""Nodes and uses of blocks, once blocks and repeats are written out."""
BLOCK_DEPTH = 16
"""Blocks that use one another."""
TEMPLATE_CHARACTERS = 1024
"""Text that a block makes of its arguments, and the name of a block's use."""
PIXELS = 2 * 89_478_485
"""Of a resized picture. Pillow refuses a file of more."""

"""The table in which each family's module registers its lowerings."""

from nnc.backends.base import Implementations

lowerings = Implementations()

"""A pytest plugin that removes the padding from allocations, so that AddressSanitizer catches
an access one byte past an operand or a command's scratch."""

import ctypes

from nnc.backends.scratch import ScratchPool
from nnc.core import storage, tensor
from nnc.core.errors import OutOfMemoryError
from nnc.testing import canaries

LIBC = ctypes.CDLL(None)


class Block(ctypes.c_void_p):
    def __del__(self, free=LIBC.free):
        free(self)


def allocate(nbytes, device):
    block = Block()
    if LIBC.posix_memalign(ctypes.byref(block), storage.ALIGNMENT, ctypes.c_size_t(nbytes)):
        raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on {device}")
    return storage.Storage(block.value, nbytes, device, block)


def pytest_configure():
    storage.Storage.allocate = staticmethod(allocate)
    storage.Storage.recycled = staticmethod(lambda nbytes: allocate(nbytes, "cpu"))
    tensor.LARGE_BYTES = 0  # or small tensors would not come from `Storage.allocate`
    tensor.allocator.cache_clear()
    ScratchPool.give_back = lambda pool, block, needed: None
    canaries.MARGIN = 1  # a view then ends where its buffer does

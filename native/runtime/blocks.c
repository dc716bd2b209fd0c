// An eager training step frees all its activations at its end. malloc then returns their pages to
// the system, and the next step loses a fifth of its time to touching fresh ones. So a freed block
// waits here for the next request of its size.
//
// The GIL guards all of this. It is C since a finaliser in Python would swallow a Ctrl-C.
#include "runtime/blocks.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

// storage.py says why blocks are page-aligned. From `HUGE_BYTES` on, NumPy too asks for huge pages.
enum { PAGE_BYTES = 4096, HUGE_BYTES = 4 << 20, MOST_SPARE_BYTES = 256 << 20, MOST_SPARES = 2048 };

typedef struct {
    size_t size; // of the contents, which start at the next page
} Block;

static Block *spares[MOST_SPARES]; // in the order in which they were freed
static int spare_count;
static size_t spare_bytes, live_bytes, peak_bytes;

static void *contents(Block *block) {
    return (void *)(((uintptr_t)(block + 1) + PAGE_BYTES - 1) & -(uintptr_t)PAGE_BYTES);
}

static Block *remove_spare(int index) {
    Block *block = spares[index];
    memmove(spares + index, spares + index + 1, (size_t)(--spare_count - index) * sizeof *spares);
    spare_bytes -= block->size;
    return block;
}

static void free_oldest_until(size_t bytes) {
    while (spare_count == MOST_SPARES || spare_bytes > bytes) PyMem_Free(remove_spare(0));
}

static void keep(Block *block) {
    live_bytes -= block->size;
    if (block->size > MOST_SPARE_BYTES) {
        PyMem_Free(block);
        return;
    }
    free_oldest_until(MOST_SPARE_BYTES - block->size);
    spares[spare_count++] = block;
    spare_bytes += block->size;
}

static void give_back(PyObject *owner) { keep(PyCapsule_GetPointer(owner, NULL)); }

static Block *find_block(size_t size) {
    // The latest is the likeliest to be in the cache still.
    for (int index = spare_count - 1; index >= 0; index--)
        if (spares[index]->size == size) return remove_spare(index);
    // Blocks of sizes that never come again may add a quarter to the peak, and no more.
    size_t needed = live_bytes + size, peak = needed > peak_bytes ? needed : peak_bytes;
    free_oldest_until(peak + peak / 4 - needed);
    Block *block = PyMem_Malloc(sizeof(Block) + PAGE_BYTES + size);
    if (!block) return NULL;
    peak_bytes = peak;
    block->size = size;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_BYTES) madvise(contents(block), size, MADV_HUGEPAGE);
#endif
    return block;
}

PyObject *take_block(PyObject *module, PyObject *size) {
    (void)module;
    Py_ssize_t bytes = PyLong_AsSsize_t(size);
    if (bytes < 0) return PyErr_NoMemory();
    Block *block = find_block((size_t)bytes);
    if (!block) {
        free_oldest_until(0);
        if (!(block = find_block((size_t)bytes))) return PyErr_NoMemory();
    }
    live_bytes += block->size;
    PyObject *owner = PyCapsule_New(block, NULL, give_back);
    if (owner) return Py_BuildValue("NN", PyLong_FromVoidPtr(contents(block)), owner);
    keep(block);
    return NULL;
}

PyObject *free_spare_blocks(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    free_oldest_until(0);
    peak_bytes = live_bytes;
    Py_RETURN_NONE;
}

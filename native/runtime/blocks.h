// A caching allocator for the large results of eager commands.
#pragma once
#include <Python.h>

PyObject *take_block(PyObject *module, PyObject *size);
PyObject *free_spare_blocks(PyObject *module, PyObject *unused);

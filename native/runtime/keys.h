// Cache keys for the arguments of views and commands. nnc/core/memo.py explains their use.
#pragma once
#include <Python.h>

PyObject *plain_key(PyObject *module, PyObject *value);

// The parts of `cmd_exec` that took longer in Python than a small command takes to run. This is a
// module of its own, since cffi cannot pass Python objects.
#include <Python.h>

#include "runtime/run.h"

static PyObject *signature_name, *address_name;

static PyObject *key_of(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    PyTypeObject *tensor = (PyTypeObject *)arguments[0];
    PyObject *operands = arguments[1];
    Py_ssize_t leading = count - 2, length = PyList_Size(operands);
    PyObject *key = length < 0 ? NULL : PyTuple_New(leading + length);
    if (!key) return NULL;
    for (Py_ssize_t i = 0; i < leading; i++) PyTuple_SetItem(key, i, Py_NewRef(arguments[2 + i]));
    for (Py_ssize_t i = 0; i < length; i++) {
        PyObject *operand = PyList_GetItem(operands, i), *signature = NULL;
        if (operand == Py_None)
            signature = Py_NewRef(Py_None);
        else if (PyObject_TypeCheck(operand, tensor))
            signature = PyObject_GetAttr(operand, signature_name);
        if (!signature) {
            Py_DECREF(key);
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        }
        PyTuple_SetItem(key, leading + i, signature);
    }
    return key;
}

static PyObject *run_on(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module, (void)count;
    const nnc_program *program = PyLong_AsVoidPtr(arguments[0]);
    uintptr_t buffers[1 + NNC_MAX_OPERANDS] = {0};
    Py_ssize_t length = PyList_Size(arguments[1]);
    for (Py_ssize_t i = 0; i < length; i++) {
        PyObject *operand = PyList_GetItem(arguments[1], i);
        if (operand == Py_None) continue;
        PyObject *address = PyObject_GetAttr(operand, address_name);
        if (!address) return NULL;
        buffers[1 + i] = (uintptr_t)PyLong_AsVoidPtr(address);
        Py_DECREF(address);
    }
    PyThreadState *thread = PyEval_SaveThread();
    int status = nnc_run(program, buffers);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(status);
}

static PyObject *address_of(PyObject *module, PyObject *array) {
    (void)module;
    Py_buffer view;
    // Without a format, since NumPy has none for bfloat16.
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES)) return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(address);
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, "address_of(array): the address of its first element."},
    {"key_of", (PyCFunction)(void (*)(void))key_of, METH_FASTCALL,
     "key_of(Tensor, operands, *first): `first`, then each operand's signature, in one tuple.\n"
     "None if an operand is neither a tensor nor None."},
    {"run_on", (PyCFunction)(void (*)(void))run_on, METH_FASTCALL,
     "run_on(program's address, operands): `nnc_run` on at most NNC_MAX_OPERANDS, with no "
     "scratch."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "nnc._calls", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__calls(void) {
    signature_name = PyUnicode_InternFromString("_signature");
    address_name = PyUnicode_InternFromString("_address");
    return signature_name && address_name ? PyModule_Create(&definition) : NULL;
}

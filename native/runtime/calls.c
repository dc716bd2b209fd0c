// The parts of `cmd_exec` that took longer in Python than a small command takes to run. This is a
// module of its own, since cffi cannot pass Python objects.
#include <Python.h>

#include "runtime/blocks.h"
#include "runtime/keys.h"
#include "runtime/run.h"

// The slots of a tensor and of a storage, in the order in which `new_tensor` has their values.
static const char *const SLOTS[] = {"_signature", "_address", "_layout", "_storage", "_writable",
                                    "address",    "nbytes",   "device",  "owner"};
enum { SIGNATURE, ADDRESS, TENSOR_SLOTS = 5, STORAGE_SLOTS = 4 };
static PyObject *slot_names[TENSOR_SLOTS + STORAGE_SLOTS], *cpu;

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
            signature = PyObject_GetAttr(operand, slot_names[SIGNATURE]);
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
        PyObject *address = PyObject_GetAttr(operand, slot_names[ADDRESS]);
        if (!address) return NULL;
        buffers[1 + i] = (uintptr_t)PyLong_AsVoidPtr(address);
        Py_DECREF(address);
    }
    PyThreadState *thread = PyEval_SaveThread();
    int status = nnc_run(program, buffers);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(status);
}

static PyObject *instance_of(PyObject *type, PyObject **names, PyObject **values, int count) {
    PyObject *instance = PyType_GenericAlloc((PyTypeObject *)type, 0);
    for (int i = 0; instance && i < count; i++)
        if (PyObject_SetAttr(instance, names[i], values[i])) Py_CLEAR(instance);
    return instance;
}

static PyObject *new_tensor(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module, (void)count;
    PyObject *layout = arguments[2], *signature = arguments[3], *nbytes = arguments[4];
    Py_ssize_t alignment = PyLong_AsSsize_t(arguments[5]);
    PyObject *block = PyByteArray_FromStringAndSize(NULL, PyLong_AsSsize_t(nbytes) + alignment);
    if (!block) return NULL;
    char *start = PyByteArray_AsString(block);
    PyObject *address = PyLong_FromVoidPtr(start + (-(uintptr_t)start & (alignment - 1)));
    PyObject *storage = NULL, *tensor = NULL;
    if (address) {
        PyObject *values[] = {address, nbytes, cpu, block};
        storage = instance_of(arguments[1], slot_names + TENSOR_SLOTS, values, STORAGE_SLOTS);
    }
    if (storage) {
        PyObject *values[] = {signature, address, layout, storage, Py_True};
        tensor = instance_of(arguments[0], slot_names, values, TENSOR_SLOTS);
    }
    Py_DECREF(block);
    Py_XDECREF(address);
    Py_XDECREF(storage);
    return tensor;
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
    {"new_tensor", (PyCFunction)(void (*)(void))new_tensor, METH_FASTCALL,
     "new_tensor(Tensor, Storage, layout, signature, nbytes, alignment): an uninitialised tensor\n"
     "on the CPU."},
    {"take_block", take_block, METH_O,
     "take_block(nbytes): the address of a block, and an owner that gives it back on dying."},
    {"free_spare_blocks", free_spare_blocks, METH_NOARGS, "Frees the blocks that were given back."},
    {"plain_key", plain_key, METH_O,
     "plain_key(value): a hashable key that only the same plain value has, or else None."},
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
    for (int i = 0; i < TENSOR_SLOTS + STORAGE_SLOTS; i++)
        if (!(slot_names[i] = PyUnicode_InternFromString(SLOTS[i]))) return NULL;
    return (cpu = PyUnicode_InternFromString("cpu")) ? PyModule_Create(&definition) : NULL;
}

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
static PyObject *slot_names[TENSOR_SLOTS + STORAGE_SLOTS], *cpu, *direct_name, *allocators_name;

// Gives None if an operand is neither a tensor nor None.
static PyObject *cache_key(PyObject *tensor, PyObject *const *first, Py_ssize_t first_count,
                           PyObject *const *operands, Py_ssize_t count) {
    PyObject *key = PyTuple_New(first_count + count);
    if (!key) return NULL;
    for (Py_ssize_t i = 0; i < first_count; i++) PyTuple_SetItem(key, i, Py_NewRef(first[i]));
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *signature = NULL;
        if (operands[i] == Py_None)
            signature = Py_NewRef(Py_None);
        else if (PyObject_TypeCheck(operands[i], (PyTypeObject *)tensor))
            signature = PyObject_GetAttr(operands[i], slot_names[SIGNATURE]);
        if (!signature) {
            Py_DECREF(key);
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        }
        PyTuple_SetItem(key, first_count + i, signature);
    }
    return key;
}

static PyObject *key_of(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Py_ssize_t length = PyList_Size(arguments[1]);
    PyObject **operands = length < 0 ? NULL : PyMem_New(PyObject *, (size_t)length);
    if (!operands) return length < 0 ? NULL : PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < length; i++) operands[i] = PyList_GetItem(arguments[1], i);
    PyObject *key = cache_key(arguments[0], arguments + 2, count - 2, operands, length);
    PyMem_Free(operands);
    return key;
}

// Holds a reference to each operand, since another thread may change the caller's lists meanwhile.
typedef struct {
    PyObject *tensors[NNC_MAX_OPERANDS];
    Py_ssize_t count, input_count;
    bool allocates;
} Operands;

static bool take_list(Operands *operands, PyObject *list) {
    Py_ssize_t length = PyList_Size(list);
    if (length > NNC_MAX_OPERANDS - operands->count) return false;
    for (Py_ssize_t i = 0; i < length; i++)
        operands->tensors[operands->count++] = Py_NewRef(PyList_GetItem(list, i));
    return true;
}

// Returns the cached `PreparedCall`, or None.
static PyObject *look_up(PyObject *cache, PyObject *tensor, PyObject *command, PyObject *backend,
                         const Operands *operands) {
    PyObject *input_count = PyLong_FromSsize_t(operands->input_count);
    if (!input_count) return NULL;
    PyObject *first[] = {command, backend, input_count, operands->allocates ? Py_True : Py_False};
    PyObject *key = cache_key(tensor, first, 4, operands->tensors, operands->count);
    Py_DECREF(input_count);
    if (!key || key == Py_None) return key;
    PyObject *entry = PyObject_Call(cache, key, NULL);
    Py_DECREF(key);
    if (!entry) {
        if (!PyErr_ExceptionMatches(PyExc_TypeError)) return NULL;
        PyErr_Clear(); // a command or backend without a hash, which `cmd_exec` explains
        Py_RETURN_NONE;
    }
    PyObject *prepared = Py_NewRef(PyList_Size(entry) ? PyList_GetItem(entry, 0) : Py_None);
    Py_DECREF(entry);
    return prepared;
}

static bool allocate_outputs(PyObject *prepared, Operands *operands) {
    PyObject *allocators = PyObject_GetAttr(prepared, allocators_name);
    if (!allocators) return false;
    PyObject *output = Py_None;
    for (Py_ssize_t i = 0; output && i < PyList_Size(allocators); i++) {
        PyObject *allocate = PyList_GetItem(allocators, i);
        output = allocate == Py_None ? Py_NewRef(Py_None) : PyObject_CallNoArgs(allocate);
        if (output) operands->tensors[operands->count++] = output;
    }
    Py_DECREF(allocators);
    return output != NULL;
}

// Of outputs that were allocated, the empty slots are left out.
static PyObject *results_of(const Operands *operands) {
    PyObject *outputs[NNC_MAX_OPERANDS];
    Py_ssize_t count = 0;
    for (Py_ssize_t i = operands->input_count; i < operands->count; i++)
        if (!operands->allocates || operands->tensors[i] != Py_None)
            outputs[count++] = operands->tensors[i];
    PyObject *results = PyTuple_New(count);
    for (Py_ssize_t i = 0; results && i < count; i++)
        PyTuple_SetItem(results, i, Py_NewRef(outputs[i]));
    return results;
}

static PyObject *raise_failure(PyObject *prepared, int status) {
    PyObject *program = PyObject_GetAttrString(prepared, "program");
    PyObject *error = program ? PyObject_CallMethod(program, "failure", "i", status) : NULL;
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(program);
    Py_XDECREF(error);
    return NULL;
}

static PyObject *run_prepared(PyObject *prepared, Operands *operands) {
    PyObject *direct = PyObject_GetAttr(prepared, direct_name);
    if (!direct) return NULL;
    const nnc_program *program = PyLong_AsVoidPtr(direct);
    Py_DECREF(direct);
    if (!program) Py_RETURN_NONE;
    if (operands->allocates && !allocate_outputs(prepared, operands)) return NULL;

    uintptr_t buffers[1 + NNC_MAX_OPERANDS] = {0};
    for (Py_ssize_t i = 0; i < operands->count; i++) {
        if (operands->tensors[i] == Py_None) continue;
        PyObject *address = PyObject_GetAttr(operands->tensors[i], slot_names[ADDRESS]);
        if (!address) return NULL;
        buffers[1 + i] = (uintptr_t)PyLong_AsVoidPtr(address);
        Py_DECREF(address);
    }
    PyThreadState *thread = PyEval_SaveThread();
    int status = nnc_run(program, buffers);
    PyEval_RestoreThread(thread);
    if (status == NNC_OVERLAP) Py_RETURN_NONE; // nothing has run yet
    return status == NNC_OK ? results_of(operands) : raise_failure(prepared, status);
}

static PyObject *run_cached(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module, (void)count;
    PyObject *inputs = arguments[4], *outputs = arguments[5], *results = NULL;
    Operands operands = {.input_count = PyList_Size(inputs), .allocates = outputs == Py_None};
    PyObject *prepared;
    if (take_list(&operands, inputs) && (operands.allocates || take_list(&operands, outputs)))
        prepared = look_up(arguments[0], arguments[1], arguments[2], arguments[3], &operands);
    else
        prepared = Py_NewRef(Py_None);
    if (prepared)
        results = prepared == Py_None ? Py_NewRef(Py_None) : run_prepared(prepared, &operands);
    Py_XDECREF(prepared);
    for (Py_ssize_t i = 0; i < operands.count; i++) Py_DECREF(operands.tensors[i]);
    return results;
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
    {"run_cached", (PyCFunction)(void (*)(void))run_cached, METH_FASTCALL,
     "run_cached(cache, Tensor, command, backend, inputs, outputs): the results of `cmd_exec`, or\n"
     "None unless the cache has a call that needs only `nnc_run`, and no operands overlap."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "nnc._calls", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__calls(void) {
    for (int i = 0; i < TENSOR_SLOTS + STORAGE_SLOTS; i++)
        if (!(slot_names[i] = PyUnicode_InternFromString(SLOTS[i]))) return NULL;
    cpu = PyUnicode_InternFromString("cpu");
    direct_name = PyUnicode_InternFromString("direct");
    allocators_name = PyUnicode_InternFromString("allocators");
    return cpu && direct_name && allocators_name ? PyModule_Create(&definition) : NULL;
}

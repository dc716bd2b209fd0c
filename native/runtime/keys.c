#include "runtime/keys.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// The limits keep a cache's keys small, and end the recursion into a list that contains itself.
enum { LONGEST_KEY = 512, DEEPEST_NESTING = 6 };

typedef struct {
    char bytes[LONGEST_KEY];
    size_t length;
} Key;

static bool append(Key *key, const void *bytes, size_t count) {
    if (count > LONGEST_KEY - key->length) return false;
    memcpy(key->bytes + key->length, bytes, count);
    key->length += count;
    return true;
}

static bool append_number(Key *key, char tag, int64_t number) {
    return append(key, &tag, 1) && append(key, &number, sizeof number);
}

// Appends a tag for the value's type, and then its contents. Returns false if it is not plain.
static bool encode(Key *key, PyObject *value, int depth) {
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && append_number(key, 'i', number);
    }
    if (value == Py_None || value == Py_Ellipsis)
        return append(key, value == Py_None ? "N" : ".", 1);
    if (PyBool_Check(value)) return append(key, value == Py_True ? "T" : "F", 1);
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AsDouble(value);
        return append(key, "f", 1) && append(key, &number, sizeof number);
    }
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t length;
        const char *text = PyUnicode_AsUTF8AndSize(value, &length);
        return text && append_number(key, 's', length) && append(key, text, (size_t)length);
    }
    if (depth == DEEPEST_NESTING) return false;
    bool is_tuple = PyTuple_CheckExact(value), is_plain;
    if (is_tuple || PyList_CheckExact(value)) {
        PyObject *(*entry_of)(PyObject *, Py_ssize_t) = is_tuple ? PyTuple_GetItem : PyList_GetItem;
        Py_ssize_t length = PySequence_Size(value);
        is_plain = append_number(key, is_tuple ? '(' : '[', length);
        for (Py_ssize_t i = 0; is_plain && i < length; i++)
            is_plain = encode(key, entry_of(value, i), depth + 1);
        return is_plain;
    }
    if (PyDict_CheckExact(value)) {
        PyObject *name, *entry;
        is_plain = append_number(key, '{', PyDict_Size(value));
        for (Py_ssize_t position = 0; is_plain && PyDict_Next(value, &position, &name, &entry);)
            is_plain = encode(key, name, depth + 1) && encode(key, entry, depth + 1);
        return is_plain;
    }
    if (!PySlice_Check(value)) return false;
    static const char *const FIELDS[] = {"start", "stop", "step"};
    static PyObject *field_names[3];
    is_plain = append(key, ":", 1);
    for (int i = 0; is_plain && i < 3; i++) {
        if (!field_names[i]) field_names[i] = PyUnicode_InternFromString(FIELDS[i]);
        PyObject *field = field_names[i] ? PyObject_GetAttr(value, field_names[i]) : NULL;
        is_plain = field && encode(key, field, depth + 1);
        Py_XDECREF(field);
    }
    return is_plain;
}

PyObject *plain_key(PyObject *module, PyObject *value) {
    (void)module;
    Key key;
    key.length = 0;
    if (encode(&key, value, 0)) return PyBytes_FromStringAndSize(key.bytes, (Py_ssize_t)key.length);
    PyErr_Clear(); // text with a lone surrogate has no UTF-8, and just goes uncached
    return Py_NewRef(Py_None);
}

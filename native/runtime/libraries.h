// Finding functions by name, in this library and in others.
#pragma once

// Loads a library, which is never unloaded. On failure, returns null and leaves the reason in the
// thread's fault.
void *nnc_open_library(const char *path);

// Null if the library has no such symbol.
void *nnc_find_symbol(void *library, const char *name);

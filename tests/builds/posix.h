// Included first, this leaves a source with what POSIX offers.
#undef _GNU_SOURCE
#define _POSIX_C_SOURCE 200809L
#include <time.h>
#include <unistd.h>

// The C library defines these whatever is asked of it.
#undef __linux__
#undef CLOCK_MONOTONIC_COARSE
#undef _SC_LEVEL2_CACHE_SIZE

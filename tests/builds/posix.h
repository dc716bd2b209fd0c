// Included before each source, to hide everything that POSIX does not offer.
#undef _GNU_SOURCE
#define _POSIX_C_SOURCE 200809L
#include <time.h>
#include <unistd.h>

// The C library defines these regardless of the feature macros.
#undef __linux__
#undef CLOCK_MONOTONIC_COARSE
#undef _SC_LEVEL2_CACHE_SIZE

#include "runtime/processor.h"

#include <unistd.h>

const char *nnc_best_isa(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        return "avx512";
    // Every processor that has these two also has F16C, which the same kernels use.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
    return "baseline";
}

int64_t nnc_cache_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (reported > 0) return reported;
#endif
    return 512 << 10;
}

// Two cores of a Xeon wrote 30 MB at 47 GB/s with non-temporal stores, and at 16 to 38 GB/s with
// ordinary ones. An EPYC's last-level cache is so fast that non-temporal stores took three times as
// long there, and broke even near 100 MB.
int64_t nnc_streamed_bytes(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) return 96 << 20;
#endif
    return 12 << 20;
}

#include "runtime/processor.h"

#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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

bool nnc_has_feature(const char *name) {
#if defined(__x86_64__)
    if (!strcmp(name, "avx512vnni")) return __builtin_cpu_supports("avx512vnni");
    if (!strcmp(name, "avx512bf16")) return __builtin_cpu_supports("avx512bf16");
    // Not every compiler's __builtin_cpu_supports knows this one.
    unsigned eax, ebx, ecx, edx;
    if (!strcmp(name, "avxvnni"))
        return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
#elif defined(__aarch64__) && defined(__linux__)
    if (!strcmp(name, "dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (!strcmp(name, "bf16")) return getauxval(AT_HWCAP2) & HWCAP2_BF16;
#endif
    (void)name;
    return false;
}

static int64_t cache_bytes = 512 << 10;

// Kernels ask often, and sysconf may run an instruction that a virtual machine must emulate.
__attribute__((constructor)) static void find_cache_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (reported > 0) cache_bytes = reported;
#endif
}

int64_t nnc_cache_bytes(void) { return cache_bytes; }

// Two cores of a Xeon wrote 30 MB at 47 GB/s with non-temporal stores, and at 16 to 38 GB/s with
// ordinary ones. An EPYC's last-level cache is so fast that non-temporal stores took three times as
// long there, and broke even near 100 MB.
int64_t nnc_streamed_bytes(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) return 96 << 20;
#endif
    return 12 << 20;
}

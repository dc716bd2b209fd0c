// Included before each source, to make masked and non-temporal accesses visible to sanitizers.
#ifdef __x86_64__
#include <immintrin.h>

static __attribute__((noinline, unused)) void watch(const void *start, unsigned long lanes,
                                                    int bytes) {
    const volatile char *memory = start;
    if (!lanes) return;
    (void)memory[__builtin_ctzl(lanes) * bytes];
    (void)memory[(64 - __builtin_clzl(lanes)) * bytes - 1];
}

#define LANES_OF_FLOATS(mask) _mm256_movemask_ps((__m256)(mask))
#define LANES_OF_DOUBLES(mask) _mm256_movemask_pd((__m256d)(mask))

#define _mm256_maskload_ps(at, m) (watch(at, LANES_OF_FLOATS(m), 4), _mm256_maskload_ps(at, m))
#define _mm256_maskload_pd(at, m) (watch(at, LANES_OF_DOUBLES(m), 8), _mm256_maskload_pd(at, m))
#define _mm256_maskstore_ps(at, m, x)                                                              \
    (watch(at, LANES_OF_FLOATS(m), 4), _mm256_maskstore_ps(at, m, x))
#define _mm256_maskstore_pd(at, m, x)                                                              \
    (watch(at, LANES_OF_DOUBLES(m), 8), _mm256_maskstore_pd(at, m, x))
#define _mm256_maskz_loadu_ps(m, at) (watch(at, m, 4), _mm256_maskz_loadu_ps(m, at))
#define _mm512_maskz_loadu_ps(m, at) (watch(at, m, 4), _mm512_maskz_loadu_ps(m, at))
#define _mm512_maskz_loadu_pd(m, at) (watch(at, m, 8), _mm512_maskz_loadu_pd(m, at))
#define _mm512_mask_storeu_ps(at, m, x) (watch(at, m, 4), _mm512_mask_storeu_ps(at, m, x))
#define _mm512_mask_storeu_pd(at, m, x) (watch(at, m, 8), _mm512_mask_storeu_pd(at, m, x))
#define _mm_maskz_loadu_epi8(m, at) (watch(at, m, 1), _mm_maskz_loadu_epi8(m, at))
#define _mm512_maskz_loadu_epi8(m, at) (watch(at, m, 1), _mm512_maskz_loadu_epi8(m, at))
#define _mm_mask_storeu_epi8(at, m, x) (watch(at, m, 1), _mm_mask_storeu_epi8(at, m, x))
#define _mm_stream_si32(at, x) (*(at) = (x))
#define _mm_stream_si128(at, x) (*(at) = (x))
#endif

// Force inlining only in the vector layer. Instrumenting every inlined copy of the rest takes
// minutes.
#ifdef NNC_ISA
#include "cpu/vector.h"
#undef INLINE
#define INLINE static inline
#endif

// Writing past the caches, for results too large to stay there. An ordinary store first reads the
// line that it is about to replace, which makes it less than half as fast.
#pragma once
#include "cpu/vector.h"

enum { CACHE_LINE = 64 };

// The processor joins neighbouring calls into whole lines, so they may be short.
INLINE void stream_bytes(char *to, const char *from, int64_t count) {
#ifdef __x86_64__
    if (((uintptr_t)to | (uintptr_t)count) % 4 == 0) {
        int64_t done = 0;
        for (; done < count && (uintptr_t)(to + done) % 16; done += 4)
            _mm_stream_si32((int *)(to + done), *(const int *)(from + done));
#pragma GCC unroll 4
        for (; done + 16 <= count; done += 16)
            _mm_stream_si128((__m128i *)(to + done),
                             _mm_loadu_si128((const __m128i *)(from + done)));
        for (; done < count; done += 4)
            _mm_stream_si32((int *)(to + done), *(const int *)(from + done));
        return;
    }
#endif
    memcpy(to, from, count);
}

// Other threads may not see what was streamed until this.
INLINE void finish_streaming(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

INLINE void prefetch_bytes(const char *start, int64_t count) {
    for (int64_t line = 0; line < count; line += CACHE_LINE) __builtin_prefetch(start + line);
    __builtin_prefetch(start + count - 1);
}

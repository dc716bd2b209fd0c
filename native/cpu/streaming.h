// Non-temporal (streaming) stores, for results too large to stay in the caches. An ordinary store
// first reads the line that it is about to replace, which makes it less than half as fast.
#pragma once
#include "cpu/vector.h"

#ifdef __x86_64__
// All loads come before all stores, because of 4K aliasing: a load waits for an earlier
// non-temporal store that matches the last 12 bits of its address. Alternating them ran up to 18
// times slower when `from` lay just before `to` within a page.
INLINE void stream_block(char *to, const char *from, int parts) {
    __m128i block[16];
    UNROLLED
        for (int i = 0; i < parts; i++) block[i] = _mm_loadu_si128((const __m128i *)from + i);
    UNROLLED
        for (int i = 0; i < parts; i++) _mm_stream_si128((__m128i *)to + i, block[i]);
}
#endif

// Calls may be short, since write combining joins neighbouring ones into whole cache lines.
INLINE void stream_bytes(char *to, const char *from, int64_t count) {
#ifdef __x86_64__
    if (((uintptr_t)to | (uintptr_t)count) % 4 == 0) {
        int64_t done = 0;
        for (; done < count && (uintptr_t)(to + done) % 16; done += 4)
            _mm_stream_si32((int *)(to + done), *(const int *)(from + done));
        for (; done + 256 <= count; done += 256) stream_block(to + done, from + done, 16);
        for (; done + 64 <= count; done += 64) stream_block(to + done, from + done, 4);
        for (; done + 16 <= count; done += 16) stream_block(to + done, from + done, 1);
        for (; done < count; done += 4)
            _mm_stream_si32((int *)(to + done), *(const int *)(from + done));
        return;
    }
#endif
    memcpy(to, from, count);
}

// Makes the non-temporal stores visible to other threads.
INLINE void finish_streaming(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

INLINE void prefetch_bytes(const char *start, int64_t count) {
    for (int64_t line = 0; line < count; line += CACHE_LINE) __builtin_prefetch(start + line);
    __builtin_prefetch(start + count - 1);
}

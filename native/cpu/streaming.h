// Writing past the caches, for results too large to stay there. An ordinary store first reads the
// line that it is about to replace, which makes it less than half as fast.
#pragma once
#include "cpu/vector.h"

enum { CACHE_LINE = 64 };

#ifdef __x86_64__
// A load waits for an earlier streamed store that matches the last 12 bits of its address. Taken in
// turns, they run up to 18 times slower when `from` lies just before `to` within a page.
INLINE void stream_block(char *to, const char *from, int parts) {
    __m128i block[16];
    UNROLLED
        for (int i = 0; i < parts; i++) block[i] = _mm_loadu_si128((const __m128i *)from + i);
    UNROLLED
        for (int i = 0; i < parts; i++) _mm_stream_si128((__m128i *)to + i, block[i]);
}
#endif

// The processor joins neighbouring calls into whole lines, so they may be short.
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

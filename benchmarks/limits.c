// Micro-benchmarks for the machine's roofline: peak FLOP/s and peak read bandwidth.
#include "cpu/vector.h"

// Enough independent sums to hide the latency of a multiply-add.
enum { SUMS = 14, STREAMS = 4 };

static volatile real sink;

// Returns the number of floating-point operations.
EXPORTED int64_t multiply(int64_t turns) {
    vec sums[SUMS], factor = splat(sink);
    UNROLLED
        for (int i = 0; i < SUMS; i++) sums[i] = splat(i);
    for (int64_t turn = 0; turn < turns; turn++) {
        UNROLLED
            for (int i = 0; i < SUMS; i++) sums[i] = multiply_add(factor, factor, sums[i]);
    }
    for (int i = 0; i < SUMS; i++) sink *= sums[i][0];
    return 2 * turns * SUMS * LANES;
}

// Returns the number of bytes. Several streams keep more cache misses in flight than one.
EXPORTED int64_t read_through(const char *data, int64_t bytes, int64_t turns) {
    int64_t length = bytes / STREAMS / VECTOR_BYTES * VECTOR_BYTES;
    vec sums[STREAMS] = {0};
    for (int64_t turn = 0; turn < turns; turn++)
        for (int64_t at = 0; at < length; at += VECTOR_BYTES) {
            UNROLLED
                for (int i = 0; i < STREAMS; i++) sums[i] += load(data + i * length + at);
        }
    for (int i = 0; i < STREAMS; i++) sink *= sums[i][0];
    return turns * STREAMS * length;
}

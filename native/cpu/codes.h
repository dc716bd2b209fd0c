// The packed form of a quantised matrix, which all kernels share so that a weight is resident once.
//
// A word is 32 bits of one column: the codes of 4 consecutive depths, or of 8 if they have 4 bits.
// Words are laid out like the floats of a packed B, as [panel][word of the depth][columns, padded
// to whole vectors]. A vector of words is thus the operand of a dot-product instruction, and masks
// take it apart into vectors of columns without a shuffle. In a word of 4-bit codes, the bytes' low
// halves hold the first four and the high halves the others. Packing makes all codes unsigned.
//
// Scales and offsets keep their dtypes, and are laid out as [panel][group][columns] likewise.
#pragma once
#include "cpu/code_vectors.h"
#include "cpu/halves.h"
#include "cpu/microkernel.h"
#include "cpu/quantized_arguments.h"
#include "cpu/ranges.h"

enum { WORD_BYTES = 4, WORD_BITS = 32 };

typedef struct {
    const nnc_code_matrix *matrix;
    const char *words, *scales, *offsets;
    int64_t row_bytes; // of one word of each column
} code_panel;

INLINE int64_t words_of(const nnc_code_matrix *matrix) {
    return (uint64_t)(matrix->depth * matrix->bits + WORD_BITS - 1) / WORD_BITS;
}

// Returns the lowest bit of a word's `nth` code.
INLINE int code_position(int nth, int bits) {
    return bits == 4 ? nth % 4 * 8 + nth / 4 * 4 : nth * bits;
}

INLINE code_panel code_panel_at(const nnc_code_matrix *matrix, const char *words,
                                const char *scales, const char *offsets, int64_t panel) {
    int64_t entries = panel * ceil_div(matrix->depth, matrix->group) * PANEL_COLUMNS;
    return (code_panel){matrix, words + panel * words_of(matrix) * PANEL_BYTES,
                        scales ? scales + entries * size_of_dtype(matrix->scale_dtype) : NULL,
                        offsets ? offsets + entries * size_of_dtype(matrix->offset_dtype) : NULL,
                        packed_row_bytes(piece_of(matrix->columns, PANEL_COLUMNS, panel).count)};
}

INLINE bool is_byte(nnc_dtype dtype) { return dtype == NNC_INT8 || dtype == NNC_UINT8; }

INLINE bool has_minimum(const code_panel *panel) {
    return panel->offsets && !is_byte(panel->matrix->offset_dtype);
}

#ifdef NNC_REAL_F32
// These three return vector `v` of a group's entries. A packed code stands for
// (code - zero)·scale + minimum.
INLINE vec scales_at(const code_panel *panel, int64_t group, int v) {
    if (!panel->scales) return splat(1);
    int64_t first = group * (panel->row_bytes / WORD_BYTES) + v * LANES;
    return load_stored(panel->scales, first, LANES, panel->matrix->scale_dtype);
}

INLINE integers zeros_at(const code_panel *panel, int64_t group, int v) {
    integers zeros = (integers){0} + (int32_t)panel->matrix->zero;
    if (!panel->offsets || has_minimum(panel)) return zeros;
    const char *from = panel->offsets + group * (panel->row_bytes / WORD_BYTES) + v * LANES;
    return zeros + load_codes(from, LANES, panel->matrix->offset_dtype);
}

INLINE vec minimums_at(const code_panel *panel, int64_t group, int v) {
    if (!has_minimum(panel)) return splat(-0.0f); // adding this changes no bit
    int64_t first = group * (panel->row_bytes / WORD_BYTES) + v * LANES;
    return load_stored(panel->offsets, first, LANES, panel->matrix->offset_dtype);
}

// Prefetches the scales and offsets of a later group, which may lie in the next panel.
INLINE void prefetch_group(const code_panel *panel, int64_t group) {
    int64_t scale = size_of_dtype(panel->matrix->scale_dtype) * PANEL_COLUMNS;
    int64_t offset = size_of_dtype(panel->matrix->offset_dtype) * PANEL_COLUMNS;
    for (int64_t line = 0; panel->scales && line < scale; line += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)panel->scales + group * scale + line), 0, 2);
    for (int64_t line = 0; panel->offsets && line < offset; line += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)panel->offsets + group * offset + line), 0, 2);
}
#endif

// Decodes packed codes (codes.h) to floats: into memory, or in registers for a product of few rows.
//
// No code is shifted or converted. With every exponent bit of a word set, one mask keeps a code and
// the exponent at which that code's lowest bit is worth 1. The result is the float 2^n + code, and
// subtracting 2^n + zero from it is exact.
#include "cpu/decoding.h"

#include "cpu/iterator.h"
#include "cpu/tile_epilogue.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

// Codes are masked in the low half of a word, where they lie within a float's mantissa.
enum { HALF_BITS = 16, MANTISSA = 23, EXPONENT_BIAS = 127, EXPONENT_BITS = 0x7f800000 };
// Prefetches run this far ahead, which covers the latency of memory.
enum { WORDS_AHEAD = 4096 / PANEL_BYTES, GROUPS_AHEAD = 8 };

#define EACH_CODE UNROLLED for (int nth = 0; nth < per_word; nth++)

// The zero points of a vector of columns, plus the 2^n of each position in half a word.
typedef struct {
    vec at[4];
} biased_zeros;

INLINE biased_zeros biased(integers zeros, int bits) {
    biased_zeros result;
    UNROLLED
        for (int position = 0; position < HALF_BITS; position += bits)
            result.at[position / 4] = to_floats(zeros) + (float)(1 << (MANTISSA - position));
    return result;
}

// Returns the `nth` code of each word, minus its zero point.
INLINE vec centred(words packed, int nth, const biased_zeros *zeros, int bits) {
    int position = code_position(nth, bits) % HALF_BITS;
    uint32_t exponent = EXPONENT_BITS;
    __asm__("" : "+r"(exponent)); // otherwise the compiler sets the bits again for each code
    words half = (code_position(nth, bits) < HALF_BITS ? packed : packed >> HALF_BITS) | exponent;
    uint32_t kept = ((1u << bits) - 1) << position | (EXPONENT_BIAS + MANTISSA - position)
                                                         << MANTISSA;
    return (vec)(half & kept) - zeros->at[position / 4];
}

// Returns the part of a group that starts at `first`, and ends by `end` at the latest.
INLINE range rest_of_group(const code_panel *panel, int64_t group, int64_t first, int64_t end) {
    return (range){first, min64((group + 1) * panel->matrix->group, end) - first};
}

INLINE void decode_column_vector(plain_tile to, const code_panel *panel, int64_t group, range depth,
                                 int v, int bits, bool adds_minimum) {
    const int per_word = WORD_BITS / bits;
    biased_zeros zeros = biased(zeros_at(panel, group, v), bits);
    vec scale = scales_at(panel, group, v), minimum = minimums_at(panel, group, v);
    int64_t row_bytes = panel->row_bytes;
    const char *from = panel->words + depth.first / per_word * row_bytes + v * VECTOR_BYTES;
    to.data += v * VECTOR_BYTES;
    for (int64_t left = depth.count; left > 0; left -= per_word, from += row_bytes) {
        words packed = (words)load(from);
        EACH_CODE {
            vec value = centred(packed, nth, &zeros, bits) * scale;
            if (nth < left) store(to.data, adds_minimum ? value + minimum : value);
            to.data += to.row_stride;
        }
    }
}

void decode_panel(plain_tile to, const code_panel *panel, range depth) {
    int64_t group = depth.first / panel->matrix->group, bits = panel->matrix->bits;
    for (int64_t k = depth.first; k < end_of(depth); group++) {
        range part = rest_of_group(panel, group, k, end_of(depth));
        prefetch_group(panel, group + GROUPS_AHEAD);
        for (int v = 0; v < panel->row_bytes / VECTOR_BYTES; v++) {
            if (has_minimum(panel))
                bits == 4 ? decode_column_vector(to, panel, group, part, v, 4, true)
                          : decode_column_vector(to, panel, group, part, v, 8, true);
            else
                bits == 4 ? decode_column_vector(to, panel, group, part, v, 4, false)
                          : decode_column_vector(to, panel, group, part, v, 8, false);
        }
        k += part.count, to.data += part.count * to.row_stride;
    }
}

// With `scales_sums`, a group's sum is scaled instead of each of its weights, which saves a quarter
// of the instructions. That needs a second set of accumulators, and so suits a single row.
INLINE void few_rows_product(const register_tile *tile, const code_panel *panel, range depth,
                             int rows, int bits, bool scales_sums) {
    // Narrow tiles alternate between two sums, to hide the latency of a multiply-add.
    const int vectors = TILE_VECTORS, per_word = WORD_BITS / bits, chains = 4 / TILE_VECTORS;
    sums sum;
    const float *a[TILE_ROWS];
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    EACH_ROW a[r] = (const float *)(tile->rows[r].a + tile->runs->a_offset) - depth.first;

    const char *b = panel->words + depth.first / per_word * PANEL_BYTES;
    for (int64_t k = depth.first, group = k / panel->matrix->group; k < end_of(depth); group++) {
        biased_zeros zeros[TILE_VECTORS];
        vec scale[TILE_VECTORS], minimum[TILE_VECTORS], unscaled[TILE_VECTORS][2] = {0};
        prefetch_group(panel, group + GROUPS_AHEAD);
        EACH_VECTOR {
            zeros[v] = biased(zeros_at(panel, group, v), bits);
            scale[v] = scales_at(panel, group, v);
            if (!scales_sums) minimum[v] = minimums_at(panel, group, v);
        }
        int64_t end = end_of(rest_of_group(panel, group, k, end_of(depth)));
        for (; k < end; k += per_word, b += PANEL_BYTES) {
            prefetch_lines(b + WORDS_AHEAD * PANEL_BYTES, vectors);
            words packed[TILE_VECTORS];
            EACH_VECTOR packed[v] = (words)load(b + v * VECTOR_BYTES);
            // In this order, one half of the words is used up before the other is needed.
            UNROLLED
                for (int position = 0; position < WORD_BITS; position += bits) {
                    int nth = bits == 4 ? position / 8 + position % 8 : position / 8;
                    EACH_VECTOR {
                        vec weight = centred(packed[v], nth, &zeros[v], bits);
                        if (scales_sums) {
                            vec *chain = &unscaled[v][position / bits % chains];
                            *chain = multiply_add(splat(a[0][k + nth]), weight, *chain);
                            continue;
                        }
                        weight = multiply_add(weight, scale[v], minimum[v]);
                        EACH_ROW sum[r][v] = multiply_add(splat(a[r][k + nth]), weight, sum[r][v]);
                    }
                }
        }
        if (scales_sums) {
            EACH_VECTOR {
                vec total = chains == 1 ? unscaled[v][0] : unscaled[v][0] + unscaled[v][1];
                sum[0][v] = multiply_add(total, scale[v], sum[0][v]);
            }
        }
    }
    apply_epilogue(reread(tile), sum, rows, vectors);
}

#define DEFINE_FEW_ROWS(name, rows, scales_sums)                                                   \
    static __attribute__((noinline)) void name(const register_tile *tile, const code_panel *panel, \
                                               range depth) {                                      \
        panel->matrix->bits == 4 ? few_rows_product(tile, panel, depth, rows, 4, scales_sums)      \
                                 : few_rows_product(tile, panel, depth, rows, 8, scales_sums);     \
    }

DEFINE_FEW_ROWS(gemv, 1, true)
DEFINE_FEW_ROWS(one_row, 1, false)
DEFINE_FEW_ROWS(two_rows, 2, false)
DEFINE_FEW_ROWS(four_rows, 4, false)

void multiply_by_codes(const register_tile *tile, const code_panel *panel, range depth) {
    int64_t rows = tile->row_count;
    if (rows == 1) return (has_minimum(panel) ? one_row : gemv)(tile, panel, depth);
    (rows == 2 ? two_rows : four_rows)(tile, panel, depth);
}

enum { Y, CODES, SCALES, OFFSETS, INDICES };

INLINE code_panel panel_of_call(const kernel_call *call, int64_t panel) {
    const nnc_code_decoding *plan = call->arguments;
    char *const *operands = call->operands;
    return code_panel_at(&plan->matrix, operands[CODES], operands[SCALES], operands[OFFSETS],
                         panel);
}

static void decode_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_code_decoding *plan = call->arguments;
    code_panel panel = panel_of_call(call, plan->first + task);
    plain_tile to = {call->operands[Y] + task * PANEL_BYTES, plan->row_stride};
    decode_panel(to, &panel, (range){0, plan->matrix.depth});
}

EXPORTED int VARIANT(decode_matrix)(const nnc_code_decoding *plan, char *const *operands) {
    nnc_parallel_for(plan->count, decode_task, &(kernel_call){plan, operands});
    return NNC_OK;
}

INLINE void decode_column(float *y, const code_panel *panel, int64_t column, int bits) {
    const int per_word = WORD_BITS / bits, v = column / LANES, lane = column % LANES;
    const char *from = panel->words + column * WORD_BYTES;
    for (int64_t k = 0, group = 0, depth = panel->matrix->depth; k < depth; group++) {
        float scale = scales_at(panel, group, v)[lane],
              minimum = minimums_at(panel, group, v)[lane];
        int32_t zero = zeros_at(panel, group, v)[lane];
        int64_t end = end_of(rest_of_group(panel, group, k, depth));
        for (; k < end; k += per_word, from += panel->row_bytes) {
            uint32_t word = *(const uint32_t *)from;
            EACH_CODE {
                int32_t code = word >> code_position(nth, bits) & ((1u << bits) - 1);
                if (k + nth < end) y[k + nth] = (float)(code - zero) * scale + minimum;
            }
        }
    }
}

enum { COLUMNS_PER_TASK = 8 };

static void gather_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_code_decoding *plan = call->arguments;
    range chosen = piece_of(plan->count, COLUMNS_PER_TASK, task);
    for (int64_t i = chosen.first; i < end_of(chosen); i++) {
        int64_t column = ((const int64_t *)call->operands[INDICES])[i];
        column += column < 0 ? plan->matrix.columns : 0;
        code_panel panel = panel_of_call(call, column / PANEL_COLUMNS);
        float *y = (float *)(call->operands[Y] + i * plan->row_stride);
        plan->matrix.bits == 4 ? decode_column(y, &panel, column % PANEL_COLUMNS, 4)
                               : decode_column(y, &panel, column % PANEL_COLUMNS, 8);
    }
}

EXPORTED int VARIANT(gather_codes)(const nnc_code_decoding *plan, char *const *operands) {
    nnc_parallel_for(ceil_div(plan->count, COLUMNS_PER_TASK), gather_task,
                     &(kernel_call){plan, operands});
    return NNC_OK;
}

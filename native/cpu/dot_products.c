// The GEMM driver's tasks for two operands of codes, or two of bfloat16, which dot-product
// instructions multiply as they are.
//
// Those instructions take a word of adjacent depths from each operand, so a task first stages its
// rows of A in its workspace. That gathers the runs of a convolution's windows, makes all codes
// signed, and finds the sums that B's zero points need. Each panel of B then goes through the whole
// depth for all of those rows, so C is written once and can hold 8-bit codes.
#include "cpu/dot_epilogue.h"
#include "runtime/thread_pool.h"

// Rows are copied and then summed so many at a time, while they are in the first-level cache.
enum { ROWS_AT_ONCE = 4 * TILE_ROWS };

typedef struct {
    char staged[ODD_ELEMENTS + NNC_MAX_STAGED_BYTES];
    column_group column_groups[NNC_MAX_DOT_GROUPS];
    row_group row_groups[NNC_MAX_ROW_GROUPS];
    row_pointers rows[NNC_MAX_BLOCK_ROWS + 2 * TILE_ROWS];
    depth_run runs[NNC_MAX_BLOCK_DEPTH];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a block must fit a thread's workspace");

typedef int8_t bytes __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));

// Copies a run with `flip` xored into each byte, and fills its last vector with zeros.
INLINE void copy_run(char *to, const char *from, int64_t length, int8_t flip) {
    for (; length >= VECTOR_BYTES; length -= VECTOR_BYTES, to += VECTOR_BYTES, from += VECTOR_BYTES)
        *(bytes *)to = *(const bytes *)from ^ flip;
    if (length == 0) return;
#if VECTOR_BYTES == 64
    __mmask64 kept = (1ull << length) - 1;
    __m512i rest = _mm512_maskz_loadu_epi8(kept, from);
    *(bytes *)to = (bytes)_mm512_maskz_add_epi8(kept, rest, _mm512_set1_epi8(flip));
#else
    *(bytes *)to = (bytes){0};
    for (; length >= 8; length -= 8, to += 8, from += 8) {
        uint64_t eight;
        memcpy(&eight, from, 8);
        eight ^= (uint8_t)flip * 0x0101010101010101u;
        memcpy(to, &eight, 8);
    }
    for (int64_t i = 0; i < length; i++) to[i] = from[i] ^ flip;
#endif
}

// Sums staged codes. They are followed by zeros, up to a multiple of `step` bytes.
INLINE int32_t sum_of(const char *codes, int64_t count, int step) {
#if defined(__x86_64__)
    if (step == VECTOR_BYTES) {
        typedef long long longs __attribute__((vector_size(VECTOR_BYTES)));
        longs totals = {0};
        int64_t k = 0;
        for (; k < count; k += VECTOR_BYTES) {
            longs shifted = (longs)(*(const bytes *)(codes + k) ^ INT8_MIN);
#if VECTOR_BYTES == 16
            totals += _mm_sad_epu8(shifted, (longs){0});
#else
            totals += JOIN(X86_PREFIX, sad_epu8)(shifted, (longs){0});
#endif
        }
#if VECTOR_BYTES == 64
        return _mm512_reduce_add_epi64(totals) - 128 * k;
#else
        int64_t total = -128 * k;
        for (int lane = 0; lane < VECTOR_BYTES / 8; lane++) total += totals[lane];
        return total;
#endif
    }
#endif
    (void)step;
    int32_t total = 0;
    for (int64_t k = 0; k < count; k += 8) {
#if defined(__x86_64__)
        __m128i shifted = _mm_loadl_epi64((const __m128i *)(codes + k)) ^ _mm_set1_epi8(INT8_MIN);
        total += _mm_cvtsi128_si32(_mm_sad_epu8(shifted, _mm_setzero_si128())) - 128 * 8;
#elif defined(__aarch64__)
        total += vaddlv_s8(vld1_s8((const int8_t *)codes + k));
#else
        for (int i = 0; i < 8; i++) total += (int8_t)codes[k + i];
#endif
    }
    return total;
}

// Returns a zero point of A, as it is once the codes are signed.
INLINE int32_t signed_zero(const char *zero, nnc_dtype dtype) {
    return (int32_t)coding_at(NULL, zero, dtype).zero - (dtype == NNC_UINT8 ? 128 : 0);
}

// Fills in the groups of one staged row.
INLINE void describe_row(row_group *groups, const nnc_quantized_contract *plan, const char *codes,
                         const char *scale, const char *zero) {
    int64_t depth = plan->b.depth, group = plan->group, left = plan->a_group;
    for (int64_t k = 0; k < depth; k += group, groups++) {
        int64_t count = min64(group, depth - k);
        int32_t point = signed_zero(zero, plan->a_dtype);
        int32_t sum =
            group >= depth ? sum_of(codes, count, VECTOR_BYTES) : sum_of(codes + k, count, 8);
        float factor = scale ? *(const float *)scale : 1;
        sum -= point * count;
        *groups = (row_group){sum, point, factor, factor * (float)sum};
        if ((left -= group) > 0) continue;
        left = plan->a_group;
        if (scale) scale += plan->a_group_strides[0];
        if (zero) zero += plan->a_group_strides[1];
    }
}

// The same for rows that all have one scale and one zero point, as those of a convolution do.
static void describe_alike_rows(row_group *groups, const nnc_quantized_contract *plan,
                                const char *codes, int64_t stride, int64_t count, const char *scale,
                                const char *zero) {
    int64_t depth = plan->b.depth;
    int32_t point = signed_zero(zero, plan->a_dtype);
    float factor = scale ? *(const float *)scale : 1;
    for (int64_t r = 0; r < count; r++, codes += stride) {
        int32_t sum = sum_of(codes, depth, VECTOR_BYTES) - point * depth;
        groups[r] = (row_group){sum, point, factor, factor * (float)sum};
    }
}

static void widen_codes(char *staged, int64_t count) {
    for (int64_t k = 0; k < count; k += VECTOR_BYTES) {
        shorts pairs = *(shorts *)(staged + k);
        *(shorts *)(staged + k) = pairs << 8 >> 8;
        *(shorts *)(staged + k + ODD_ELEMENTS) = pairs >> 8;
    }
}

// Copies rows of A end to end, each filled with zeros to whole vectors.
static void copy_rows(char *staged, int64_t stride, const row_pointers *rows, int64_t count,
                      const depth_run *runs, int64_t run_count, nnc_dtype dtype) {
    int64_t size = size_of_dtype(dtype), offset = runs->a_offset, length = runs->length * size;
    int8_t flip = dtype == NNC_UINT8 ? INT8_MIN : 0;
    for (int64_t r = 0; r < count; r++, staged += stride) {
        if (run_count > 1) *(bytes *)(staged + stride - VECTOR_BYTES) = (bytes){0};
        copy_run(staged, rows[r].a + offset, length, flip);
        // Whole rows of the depth's innermost axis are equally long.
        for (int64_t i = 1; i < run_count; i++)
            copy_run(staged + i * length, rows[r].a + runs[i].a_offset, length, flip);
    }
}

static void stage_rows(const partition *work, const iterator *batch, range rows,
                       const dot_tile *tile, workspace *memory) {
    const nnc_quantized_contract *plan = quantized(work);
    const nnc_loop_nest *loops = &work->contract->rows;
    int64_t stride = tile->a_stride, groups = tile->groups;
    int64_t run_count = list_runs(&work->contract->depth, (range){0, plan->b.depth}, memory->runs);
    const char *scale = operand_at(work, batch, NNC_A_SCALE),
               *zero = operand_at(work, batch, NNC_A_ZERO);
    bool are_alike = groups == 1;
    for (const nnc_axis *axis = loops->axes; axis < loops->axes + loops->rank; axis++)
        are_alike &= !axis->strides[NNC_A_SCALE] && !axis->strides[NNC_A_ZERO];
    iterator at;
    seek(&at, loops, BATCH_OPERANDS, rows.first);

    range some = piece_of(rows.count, ROWS_AT_ONCE, 0);
    for (; some.count > 0; some = range_after(some, rows.count)) {
        char *staged = memory->staged + some.first * stride;
        row_group *described = memory->row_groups + some.first * groups;
        copy_rows(staged, stride, memory->rows + some.first, some.count, memory->runs, run_count,
                  plan->a_dtype);
        if (!is_byte(plan->a_dtype)) continue;
        if (are_alike)
            describe_alike_rows(described, plan, staged, stride, some.count, scale, zero);
        for (int64_t r = 0; !are_alike && r < some.count; r++, advance(&at, loops, BATCH_OPERANDS))
            describe_row(described + r * groups, plan, staged + r * stride,
                         scale ? scale + at.offset[NNC_A_SCALE] : NULL,
                         zero ? zero + at.offset[NNC_A_ZERO] : NULL);
        if (((const dot_microkernels *)plan->microkernels)->widens_a)
            widen_codes(staged, some.count * stride);
    }
    // A tile may have two more rows than it stores. Stale scales could be subnormal, and so slow.
    memset(memory->row_groups + rows.count * groups, 0, 2 * groups * sizeof(row_group));
}

// Fills in the groups of a panel's columns, and tells the tile which of their terms it needs.
static void describe_columns(dot_tile *tile, const nnc_quantized_contract *plan,
                             const code_panel *panel, const char *sums, int64_t columns,
                             workspace *memory) {
    int32_t shift = ((const dot_microkernels *)plan->microkernels)->b_shift;
    int32_t factor = plan->a_zeros_vary ? -1 : -memory->row_groups->zero;
    integers differences = {0};
    for (int64_t g = 0, entry = 0; g < tile->groups; g++) {
        column_group *to = memory->column_groups + g;
        range depth = piece_of(plan->b.depth, plan->group, g);
        entry += depth.first == (entry + 1) * plan->b.group;
        prefetch_group(panel, entry + tile->groups);
        for (int v = 0; v * LANES < columns; v++) {
            to->scales[v] = scales_at(panel, entry, v);
            to->zeros[v] = zeros_at(panel, entry, v) - shift;
            if (tile->has_minimum) to->minimums[v] = minimums_at(panel, entry, v);
            to->sums[v] = (integers){0};
            if (sums) {
                integers total = (integers)load(sums + g * panel->row_bytes + v * VECTOR_BYTES);
                to->sums[v] = (total - shift * (int32_t)depth.count) * factor;
            }
            differences |= (to->zeros[v] ^ to->zeros[0][0]) & first_lanes(columns - v * LANES);
        }
    }
    tile->b_zeros_vary = any_lane(differences != 0);
}

// Returns true if the first addend is the same for all rows, so that the microkernels can add it.
static bool has_bias(const partition *work) {
    const nnc_contract *contract = work->contract;
    bool is_bias = work->operands[ADDENDS] && contract->columns.strides[ADDENDS];
    for (int64_t a = 0; a < contract->rows.rank; a++)
        is_bias &= !contract->rows.axes[a].strides[ADDENDS];
    return is_bias;
}

INLINE void prefetch_results(const dot_epilogue *how, const row_pointers *rows, int64_t count,
                             range columns) {
    int64_t size = is_byte(how->result.dtype) ? 1 : REAL_BYTES;
    for (const row_pointers *row = rows; row < rows + count; row++) {
        for (int64_t line = 0; line < columns.count * size; line += CACHE_LINE)
            __builtin_prefetch(row->c + columns.first * size + line);
        if (how->adds_codes) __builtin_prefetch(row->addends[1] + columns.first);
    }
}

void multiply_by_dots(const partition *work, const iterator *batch, range rows, range panels) {
    const nnc_quantized_contract *plan = quantized(work);
    workspace *memory = nnc_workspace();
    vec totals[TILE_ROWS][TILE_VECTORS], bias[TILE_VECTORS] = {0};
    dot_tile tile = {
        .a_stride =
            ceil_div(plan->b.depth * size_of_dtype(plan->a_dtype), VECTOR_BYTES) * VECTOR_BYTES,
        .words = words_of(&plan->b),
        .group_words = plan->group * plan->b.bits / WORD_BITS,
        .groups = ceil_div(plan->b.depth, plan->group),
        .columns = memory->column_groups,
        .a_zeros_vary = plan->a_zeros_vary,
        .keeps_integers = plan->c_dtype == NNC_INT32,
        .bias = bias,
        .totals = totals,
    };
    dot_epilogue epilogue = epilogue_of(work, has_bias(work));
    list_rows(work, batch, rows, memory->rows);
    stage_rows(work, batch, rows, &tile, memory);

    const char *sums = operand_at(work, batch, NNC_B_SUMS);
    int64_t row_tiles = ceil_div(rows.count, TILE_ROWS);
    for (int64_t index = panels.first; index < end_of(panels); index++) {
        range columns = piece_of(plan->b.columns, PANEL_COLUMNS, index);
        code_panel panel = code_panel_at(&plan->b, operand_at(work, batch, B),
                                         operand_at(work, batch, NNC_B_SCALE),
                                         operand_at(work, batch, NNC_B_OFFSET), index);
        tile.b = panel.words, tile.has_minimum = has_minimum(&panel);
        if (is_byte(plan->a_dtype))
            describe_columns(&tile, plan, &panel,
                             sums ? sums + index * tile.groups * PANEL_BYTES : NULL, columns.count,
                             memory);
        for (int64_t c = 0; epilogue.first_addend && c < columns.count; c += LANES)
            bias[c / LANES] =
                load_first((const float *)memory->rows->addends[0] + columns.first + c,
                           min64(LANES, columns.count - c));
        // Only the first tile reads new codes, but all share the prefetches of the next panel.
        tile.ahead_step = ceil_div(PANEL_BYTES, row_tiles);
        tile.ahead =
            (uintptr_t)tile.b + PREFETCH_BYTES + (row_tiles - 1) * tile.ahead_step * tile.words;
        for (int64_t first = 0; first < rows.count; first += TILE_ROWS) {
            int64_t count = min64(TILE_ROWS, rows.count - first);
            tile.a = memory->staged + first * tile.a_stride;
            tile.rows = memory->row_groups + first * tile.groups;
            prefetch_results(&epilogue, memory->rows + first, count, columns);
            choose_dot_microkernel(plan->microkernels, count,
                                   panel.row_bytes / VECTOR_BYTES)(&tile);
            finish_tile(&epilogue, memory->rows + first, count, totals[0], columns);
            tile.ahead += tile.ahead_step * tile.words;
        }
    }
}

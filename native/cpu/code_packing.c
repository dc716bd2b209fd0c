// Packs codes into the form that codes.h describes, unpacks them, and sums them by groups.
#include "cpu/codes.h"
#include "cpu/iterator.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { PACKED, PLAIN };

typedef enum { PACK, UNPACK, SUM } direction;

typedef struct {
    const nnc_code_packing *plan;
    char *const *operands;
    direction direction;
} job;

INLINE uint32_t read_code(const uint8_t *plain, int64_t place, int bits) {
    if (bits == 16) return ((const uint16_t *)plain)[place];
    return bits == 8 ? plain[place] : plain[place >> 1] >> (place & 1) * 4 & 15;
}

INLINE void write_code(uint8_t *plain, int64_t place, int bits, uint32_t code) {
    int shift = (place & 1) * 4;
    if (bits == 16)
        ((uint16_t *)plain)[place] = code;
    else if (bits == 8)
        plain[place] = code;
    else
        plain[place >> 1] = (plain[place >> 1] & ~(15 << shift)) | (code & 15) << shift;
}

// Exchanges the chosen bits with those that are `distance` higher.
INLINE uint32_t exchanged(uint32_t word, uint32_t chosen, int distance) {
    uint32_t difference = (word ^ word >> distance) & chosen;
    return word ^ difference ^ difference << distance;
}

// The codes of one word, by their places in a column.
typedef struct {
    int64_t places[8];
    int count;
    bool are_adjacent;
} word_source;

INLINE uint32_t read_word(const uint8_t *plain, int64_t column, const word_source *source,
                          int bits) {
    uint32_t word = 0;
    int64_t first = column + source->places[0];
    if (source->are_adjacent && first * bits % 8 == 0) {
        memcpy(&word, plain + first * bits / 8, WORD_BYTES);
        return bits == 4 ? exchanged(exchanged(word, 0x0000ff00, 8), 0x00f000f0, 4) : word;
    }
    for (int nth = 0; nth < source->count; nth++)
        word |= read_code(plain, column + source->places[nth], bits) << code_position(nth, bits);
    return word;
}

INLINE uint32_t sum_of_codes(uint32_t word, int bits) {
    if (bits == 4) word = (word & 0x0f0f0f0f) + (word >> 4 & 0x0f0f0f0f);
    word = (word & 0x00ff00ff) + (word >> 8 & 0x00ff00ff);
    return (word & 0xffff) + (word >> 16);
}

INLINE void move_panel(const job *work, int64_t task, int bits) {
    const nnc_code_packing *plan = work->plan;
    const nnc_code_matrix *matrix = &plan->matrix;
    int64_t panels = ceil_div(matrix->columns, PANEL_COLUMNS), panel = task % panels;
    range columns = piece_of(matrix->columns, PANEL_COLUMNS, panel);
    int64_t width = packed_row_bytes(columns.count) / WORD_BYTES, starts[PANEL_COLUMNS];
    int64_t height =
        work->direction == SUM ? ceil_div(matrix->depth, matrix->group) : words_of(matrix);
    int64_t before = task / panels * packed_row_bytes(matrix->columns) / WORD_BYTES + columns.first;
    uint32_t *packed = (uint32_t *)work->operands[PACKED] + before * height;
    uint8_t *plain = (uint8_t *)work->operands[PLAIN];
    if (work->direction == SUM || (work->direction == PACK && columns.count < width))
        memset(packed, 0, height * width * WORD_BYTES);

    iterator batch, at;
    seek(&batch, &plan->batch, 1, task / panels);
    seek(&at, &plan->columns, 1, columns.first);
    for (int64_t c = 0; c < columns.count; c++, advance(&at, &plan->columns, 1))
        starts[c] = plan->first + batch.offset[0] + at.offset[0];
    seek(&at, &plan->depth, 1, 0);
    for (int64_t k = 0; k < matrix->depth; k += WORD_BITS / bits) {
        word_source source = {.count = min64(WORD_BITS / bits, matrix->depth - k)};
        uint32_t signs = 0;
        source.are_adjacent = source.count == WORD_BITS / bits;
        for (int nth = 0; nth < source.count; nth++, advance(&at, &plan->depth, 1)) {
            source.places[nth] = at.offset[0];
            source.are_adjacent &= at.offset[0] == source.places[0] + nth;
            signs |= (uint32_t)matrix->zero << code_position(nth, bits);
        }
        uint32_t *row =
            packed + (work->direction == SUM ? k / matrix->group : k * bits / WORD_BITS) * width;
        for (int64_t c = 0; c < columns.count; c++) {
            if (work->direction == UNPACK) {
                for (int nth = 0; nth < source.count; nth++)
                    write_code(plain, starts[c] + source.places[nth], bits,
                               (row[c] ^ signs) >> code_position(nth, bits));
                continue;
            }
            uint32_t word = read_word(plain, starts[c], &source, bits) ^ signs;
            row[c] = work->direction == SUM ? row[c] + sum_of_codes(word, bits) : word;
        }
    }
}

static void panel_task(const void *work, int64_t task) {
    int64_t bits = ((const job *)work)->plan->matrix.bits;
    bits == 4   ? move_panel(work, task, 4)
    : bits == 8 ? move_panel(work, task, 8)
                : move_panel(work, task, 16);
}

static int run(const nnc_code_packing *plan, char *const *operands, direction direction) {
    job work = {plan, operands, direction};
    int64_t tasks = plan->batch.count * ceil_div(plan->matrix.columns, PANEL_COLUMNS);
    // Two panels may have codes in one byte, and so must not be unpacked at the same time.
    if (direction == UNPACK && plan->matrix.bits == 4)
        for (int64_t task = 0; task < tasks; task++) panel_task(&work, task);
    else
        nnc_parallel_for(tasks, panel_task, &work);
    return NNC_OK;
}

EXPORTED int VARIANT(pack_codes)(const nnc_code_packing *plan, char *const *operands) {
    return run(plan, operands, PACK);
}

EXPORTED int VARIANT(unpack_codes)(const nnc_code_packing *plan, char *const *operands) {
    return run(plan, operands, UNPACK);
}

EXPORTED int VARIANT(sum_codes)(const nnc_code_packing *plan, char *const *operands) {
    return run(plan, operands, SUM);
}

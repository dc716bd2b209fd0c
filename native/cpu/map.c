// Element-wise kernels: one loop over tiles, and a function for each formula.
#include "cpu/arithmetic.h"
#include "cpu/copy_halves.h"
#include "cpu/iterator.h"
#include "cpu/streaming.h"
#include "cpu/tile.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/elements.h"

enum { PREFETCH_BYTES = 2048 };

typedef void lanewise(vec *results, const vec *arguments);

INLINE void apply_at(lanewise *function, int outputs, int inputs, vec *arguments, real *const *rows,
                     int64_t column, int64_t left) {
    vec results[NNC_LOOP_OPERANDS];
    if (__builtin_expect(left >= LANES, 1)) {
        UNROLLED
            for (int i = 0; i < inputs; i++) arguments[i] = load(rows[outputs + i] + column);
    } else {
        UNROLLED
            for (int i = 0; i < inputs; i++)
                arguments[i] = load_first(rows[outputs + i] + column, left);
    }
    // A long formula fills the processor's out-of-order window, which then cannot start the next
    // cache misses early.
    UNROLLED
        for (int i = 0; i < outputs + inputs; i++)
            __builtin_prefetch((const char *)(rows[i] + column) + PREFETCH_BYTES);
    function(results, arguments);
    if (__builtin_expect(left >= LANES, 1)) {
        UNROLLED
            for (int i = 0; i < outputs; i++) store(rows[i] + column, results[i]);
    } else {
        UNROLLED
            for (int i = 0; i < outputs; i++) store_first(rows[i] + column, results[i], left);
    }
}

INLINE void apply(lanewise *function, int outputs, int inputs, int arity,
                  const plain_tile *operands, int64_t rows, int64_t columns,
                  const nnc_scalar *scalars) {
    vec arguments[NNC_LOOP_OPERANDS + NNC_MAX_SCALARS];
    UNROLLED
        for (int i = inputs; i < arity; i++) {
            const nnc_scalar *scalar = &scalars[i - inputs];
            arguments[i] = splat(REAL_IS_INTEGER ? (real)scalar->integer : (real)scalar->real);
        }
    for (int64_t r = 0; r < rows; r++) {
        real *row[NNC_LOOP_OPERANDS];
        UNROLLED
            for (int i = 0; i < outputs + inputs; i++)
                row[i] = (real *)(operands[i].data + r * operands[i].row_stride);
        // The partial vector at a row's end goes through the same loop. A second copy of each
        // formula for it would make the extension a tenth larger.
        for (int64_t c = 0; c < columns; c += LANES)
            apply_at(function, outputs, inputs, arguments, row, c, columns - c);
    }
}

#define EXPORT_FORMULA(name, outputs, tensors, arity)                                              \
    EXPORTED void VARIANT(formula_##name)(const plain_tile *operands, int64_t rows,                \
                                          int64_t columns, const nnc_scalar *scalars) {            \
        apply(lanewise_##name, outputs, tensors, arity, operands, rows, columns, scalars);         \
    }

#include "shared/formulas.h"

// The padding avoids cache set conflicts between the buffers.
typedef real tile_buffer[NNC_TILE_CAPACITY + 5 * LANES];
_Static_assert(NNC_MAP_TILES * sizeof(tile_buffer) <= NNC_WORKSPACE_BYTES,
               "a map's tiles must fit a thread's workspace");

static void round_tile(plain_tile values, char *spare, nnc_dtype dtype, int64_t count) {
    strided_tile rounded = {spare, 0, size_of_dtype(dtype), dtype};
    store_tile(&rounded, values, 1, count);
    load_tile(values, &rounded, 1, count);
}

static void take_step(const nnc_map_step *step, const plain_tile *tiles, int64_t rows,
                      int64_t columns) {
    plain_tile operands[NNC_LOOP_OPERANDS];
    bool adjacent = true;
    for (int64_t i = 0; i < step->tile_count; i++) {
        operands[i] = tiles[step->tiles[i]];
        adjacent &= operands[i].row_stride == columns * REAL_BYTES;
    }
    // Treat adjacent rows as one long row, which has one partial vector instead of one for each
    // row.
    if (adjacent) columns *= rows, rows = 1;
    if (step->formula)
        ((formula *)step->formula)(operands, rows, columns, step->scalars);
    else
        round_tile(operands[0], operands[1].data, step->dtype, columns);
}

typedef struct {
    int64_t rows, columns;
} extent;

INLINE strided_tile place_of(const nnc_map *map, char *const *operands, const iterator *at,
                             int64_t i) {
    return (strided_tile){operands[i] + at->offset[i], map->tiling.rows.axis.strides[i],
                          map->tiling.columns.axis.strides[i], map->dtypes[i]};
}

INLINE bool copies_halves(const nnc_map *map) {
    return REAL_DTYPE == NNC_FLOAT32 && !map->step_count && map->dtypes[0] == map->dtypes[1] &&
           size_of_dtype(map->dtypes[0]) == 2;
}

// On entry, `places` and `last` describe the task's previous tile. On return, they describe this
// one.
static void map_tile(const nnc_map *map, char *const *operands, const iterator *at,
                     tile_buffer *buffers, strided_tile *places, extent *last) {
    const nnc_tiling *tiling = &map->tiling;
    int64_t columns = piece_length(&tiling->columns, at->index[0]);
    int64_t rows = piece_length(&tiling->rows, at->index[1]);
    if (copies_halves(map))
        return copy_halves(place_of(map, operands, at, 0), place_of(map, operands, at, 1), rows,
                           columns);
    bool alike = map->step_count && rows == last->rows && columns == last->columns;
    plain_tile tiles[NNC_MAP_TILES];
    for (int64_t i = 0; i < map->tile_count; i++)
        tiles[i] = (plain_tile){(char *)buffers[i], columns * REAL_BYTES};
    for (int64_t i = 0; i < map->operand_count; i++) {
        // A broadcast input, such as a scalar, is often in its buffer already.
        bool loaded = alike && places[i].data == operands[i] + at->offset[i];
        places[i] = place_of(map, operands, at, i);
        if (!map->staged[i]) tiles[i] = (plain_tile){places[i].data, places[i].row_stride};
        if (!map->staged[i] || i < map->output_count) continue;
        bool repeats = places[i].row_stride == 0 && !map->flat && map->step_count;
        if (!loaded)
            load_tile(map->step_count ? tiles[i] : tiles[0], &places[i], repeats ? 1 : rows,
                      columns);
        if (repeats) tiles[i].row_stride = 0;
    }
    for (int64_t s = 0; s < map->step_count; s++) take_step(&map->steps[s], tiles, rows, columns);
    *last = (extent){rows, columns};
    for (int64_t i = 0; i < map->output_count; i++)
        if (map->staged[i])
            (map->nontemporal ? stream_tile : store_tile)(&places[i], tiles[i], rows, columns);
}

static void map_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_map *map = call->arguments;
    const nnc_tiling *tiling = &map->tiling;
    tile_buffer *buffers = nnc_workspace();
    int64_t first = task * tiling->tiles_per_task;
    strided_tile places[NNC_LOOP_OPERANDS];
    extent last = {0, 0};
    iterator at;
    seek(&at, &tiling->tiles, map->operand_count, first);
    for (int64_t left = min64(tiling->tiles_per_task, tiling->tiles.count - first); left > 0;
         left--) {
        map_tile(map, call->operands, &at, buffers, places, &last);
        if (left > 1) advance(&at, &tiling->tiles, map->operand_count);
    }
    if (map->nontemporal) finish_streaming();
}

EXPORTED int VARIANT(map)(const nnc_map *map, char *const *operands) {
    int64_t tasks = ceil_div(map->tiling.tiles.count, map->tiling.tiles_per_task);
    nnc_parallel_for(tasks, map_task, &(kernel_call){map, operands});
    return NNC_OK;
}

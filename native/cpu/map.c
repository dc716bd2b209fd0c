// Element-wise kernels: one loop over tiles, and a function for each formula.
#include "cpu/arithmetic.h"
#include "cpu/streaming.h"
#include "cpu/tile.h"
#include "cpu/walk.h"
#include "runtime/run.h"
#include "runtime/workers.h"

#ifndef NNC_REAL_I64
#include "cpu/transcendental.h"
#endif

enum { PREFETCH_BYTES = 2048 };

typedef void lanewise(vec *results, const vec *arguments);

INLINE void apply_at(lanewise *function, int outputs, int inputs, vec *arguments, real *const *rows,
                     int64_t column, int64_t count) {
    vec results[NNC_WALK_OPERANDS];
    UNROLLED
        for (int i = 0; i < inputs; i++) {
            const real *from = rows[outputs + i] + column;
            arguments[i] = count == LANES ? load(from) : load_first(from, count);
        }
    // A long formula fills the processor's window, which then never reaches the next cache misses.
    UNROLLED
        for (int i = 0; i < outputs + inputs; i++)
            __builtin_prefetch((const char *)(rows[i] + column) + PREFETCH_BYTES);
    function(results, arguments);
    UNROLLED
        for (int i = 0; i < outputs; i++) {
            if (count == LANES)
                store(rows[i] + column, results[i]);
            else
                store_first(rows[i] + column, results[i], count);
        }
}

INLINE void apply(lanewise *function, int outputs, int inputs, int arity,
                  const plain_tile *operands, int64_t rows, int64_t columns,
                  const nnc_scalar *scalars) {
    vec arguments[NNC_WALK_OPERANDS + NNC_MAX_SCALARS];
    UNROLLED
        for (int i = inputs; i < arity; i++) {
            const nnc_scalar *scalar = &scalars[i - inputs];
            arguments[i] =
                splat(REAL_DTYPE == NNC_INT64 ? (real)scalar->integer : (real)scalar->real);
        }
    for (int64_t r = 0; r < rows; r++) {
        real *row[NNC_WALK_OPERANDS];
        UNROLLED
            for (int i = 0; i < outputs + inputs; i++)
                row[i] = (real *)(operands[i].data + r * operands[i].row_stride);
        int64_t c = 0;
        for (; c + LANES <= columns; c += LANES)
            apply_at(function, outputs, inputs, arguments, row, c, LANES);
        if (c < columns) apply_at(function, outputs, inputs, arguments, row, c, columns - c);
    }
}

#define EXPORT_FORMULA(name, outputs, tensors, arity)                                              \
    EXPORTED void VARIANT(formula_##name)(const plain_tile *operands, int64_t rows,                \
                                          int64_t columns, const nnc_scalar *scalars) {            \
        apply(lanewise_##name, outputs, tensors, arity, operands, rows, columns, scalars);         \
    }

#include "shared/formulas.h"

static void map_tile(const nnc_map *map, char *const *operands, const cursor *at, real *buffers) {
    const nnc_tiling *tiling = &map->tiling;
    int64_t columns = piece_length(&tiling->columns, at->index[0]);
    int64_t rows = piece_length(&tiling->rows, at->index[1]);
    strided_tile places[NNC_WALK_OPERANDS];
    plain_tile tiles[NNC_WALK_OPERANDS];
    for (int64_t i = 0; i < map->operand_count; i++) {
        places[i] = (strided_tile){operands[i] + at->offset[i], tiling->rows.axis.strides[i],
                                   tiling->columns.axis.strides[i], map->dtypes[i]};
        tiles[i] = (plain_tile){places[i].data, places[i].row_stride};
        if (!map->staged[i]) continue;
        // The extra vectors keep the buffers out of each other's cache sets.
        tiles[i] = (plain_tile){(char *)(buffers + i * (NNC_TILE_CAPACITY + 5 * LANES)),
                                columns * REAL_BYTES};
        if (i < map->output_count) continue;
        bool repeats = places[i].row_stride == 0 && !map->flat && map->formula;
        load_tile(map->formula ? tiles[i] : tiles[0], &places[i], repeats ? 1 : rows, columns);
        if (repeats) tiles[i].row_stride = 0;
    }
    if (map->formula)
        ((formula *)map->formula)(tiles, map->flat ? 1 : rows, map->flat ? rows * columns : columns,
                                  map->scalars);
    for (int64_t i = 0; i < map->output_count; i++)
        if (map->staged[i])
            (map->streams ? stream_tile : store_tile)(&places[i], tiles[i], rows, columns);
}

static void map_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_map *map = call->arguments;
    const nnc_tiling *tiling = &map->tiling;
    real *buffers = nnc_workspace();
    int64_t first = task * tiling->tiles_per_task;
    cursor at;
    seek(&at, &tiling->tiles, map->operand_count, first);
    for (int64_t left = lesser(tiling->tiles_per_task, tiling->tiles.count - first); left > 0;
         left--) {
        map_tile(map, call->operands, &at, buffers);
        if (left > 1) advance(&at, &tiling->tiles, map->operand_count);
    }
    if (map->streams) finish_streaming();
}

EXPORTED int VARIANT(map)(const nnc_map *map, char *const *operands) {
    int64_t tasks = pieces(map->tiling.tiles.count, map->tiling.tiles_per_task);
    nnc_parallel_for(tasks, map_task, &(kernel_call){map, operands});
    return NNC_OK;
}

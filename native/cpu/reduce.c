// Reductions of any view. `real` is the type that they accumulate in.
#include "cpu/iterator.h"
#include "cpu/reduce_loops.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { OUTPUT, X, Y, CENTRE, OPERANDS };

typedef struct {
    void (*accumulate)(const input_tile *);
    real identity;
    int results;
} reducer;

// The body gives the term of one `result`.
#define REDUCER_OF_MANY(name, results, operand_count, combine, identity)                           \
    INLINE vec terms_##name(int result, term_inputs at);                                           \
    static void accumulate_##name(const input_tile *tile) {                                        \
        reduce_tile((rule){terms_##name, results, combine, identity, operand_count, false},        \
                    *tile);                                                                        \
    }                                                                                              \
    EXPORTED const reducer VARIANT(reducer_##name) = {accumulate_##name, identity, results};       \
    INLINE vec terms_##name(int result, term_inputs at)

#define REDUCER(name, operand_count, combine, identity)                                            \
    INLINE vec term_##name(term_inputs at);                                                        \
    REDUCER_OF_MANY(name, 1, operand_count, combine, identity) {                                   \
        return (void)result, term_##name(at);                                                      \
    }                                                                                              \
    INLINE vec term_##name(term_inputs at)

#include "shared/reducers.h"

#ifdef NNC_REAL_F64
REDUCER_OF_MANY(deviations_squares, 2, 1, plus, 0) {
    return result == 0 ? term_deviations(at) : term_squares(at);
}

REDUCER_OF_MANY(deviations_squares_weights_products, 4, 2, plus, 0) {
    if (result < 2) return terms_deviations_squares(result, at);
    return result == 2 ? term_weights(at) : term_products(at);
}
#endif

typedef struct {
    per_output totals[MAX_RESULTS], error[MAX_RESULTS], centres, staged[2];
} workspace;

static plain_tile readable(const nnc_reduce *reduce, int operand, char *data,
                           const input_tile *tile, real *buffer) {
    int64_t kept = reduce->kept.axis.strides[operand],
            reduced = reduce->reduced.axis.strides[operand];
    strided_tile place = {data, tile->across ? reduced : kept, tile->across ? kept : reduced,
                          reduce->dtypes[operand]};
    if (!reduce->staged[operand]) return (plain_tile){data, place.row_stride};
    plain_tile staged = {(char *)buffer, tile->columns * (tile->narrow ? 4 : REAL_BYTES)};
    ((tile_loader *)reduce->load_operand)(staged, &place, tile->rows, tile->columns);
    return staged;
}

static void finish(const nnc_reduce *reduce, real *totals, const real *error, int64_t count) {
#ifdef NNC_REAL_F64
    for (int64_t i = 0; i < count && !reduce->narrow; i += LANES)
        store(totals + i, compensated_value((compensated_sum){load(totals + i), load(error + i)}));
    if (reduce->divisor != 1)
        for (int64_t i = 0; i < count; i++) totals[i] /= reduce->divisor;
    if (reduce->takes_root)
        for (int64_t i = 0; i < count; i++) totals[i] = sqrt(totals[i]);
#else
    (void)reduce, (void)totals, (void)error, (void)count;
#endif
}

static void reduce_unit(const nnc_reduce *reduce, char *const *operands, int64_t unit,
                        workspace *memory) {
    const reducer *reducer = reduce->reducer;
    int64_t part = unit / reduce->kept_tiles.count;
    iterator kept, reduced;
    seek(&kept, &reduce->kept_tiles, OPERANDS, unit % reduce->kept_tiles.count);
    int64_t outputs = piece_length(&reduce->kept, kept.index[0]);
    const int64_t *strides = reduce->kept.axis.strides;

    for (int64_t i = 0; i < outputs; i += LANES) {
        for (int k = 0; k < reducer->results; k++) {
            store(memory->totals[k] + i, splat(reducer->identity));
            if (!reduce->narrow) store(memory->error[k] + i, splat(0));
        }
    }
    if (operands[CENTRE]) {
        strided_tile centres = {operands[CENTRE] + kept.offset[CENTRE], 0, strides[CENTRE],
                                reduce->dtypes[CENTRE]};
        load_tile((plain_tile){(char *)memory->centres, 0}, &centres, 1, outputs);
    }

    input_tile tile = {.totals = memory->totals,
                       .error = memory->error,
                       .centres = memory->centres,
                       .narrow = reduce->narrow,
                       .across = reduce->across};
    int64_t first = part * reduce->tiles_per_part;
    seek(&reduced, &reduce->reduced_tiles, CENTRE, first);
    for (int64_t left = min64(reduce->tiles_per_part, reduce->reduced_tiles.count - first);
         left > 0; left--) {
        int64_t terms = piece_length(&reduce->reduced, reduced.index[0]);
        tile.rows = tile.across ? terms : outputs;
        tile.columns = tile.across ? outputs : terms;
        tile.first_position = reduced.index[0] * reduce->reduced.step;
        for (int i = X; i <= Y && operands[i]; i++) {
            char *data = operands[i] + kept.offset[i] + reduced.offset[i];
            *(i == X ? &tile.x : &tile.y) = readable(reduce, i, data, &tile, memory->staged[i - X]);
        }
        reducer->accumulate(&tile);
        advance(&reduced, &reduce->reduced_tiles, CENTRE);
    }

    char *output = operands[OUTPUT] + kept.offset[OUTPUT] + part * reduce->part_stride;
    for (int k = 0; k < reducer->results; k++, output += reduce->result_stride) {
        finish(reduce, memory->totals[k], memory->error[k], outputs);
        store_tile(&(strided_tile){output, 0, strides[OUTPUT], reduce->dtypes[OUTPUT]},
                   (plain_tile){(char *)memory->totals[k], 0}, 1, outputs);
    }
}

static void reduce_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_reduce *reduce = call->arguments;
    int64_t first = task * reduce->units_per_task;
    int64_t end =
        min64(first + reduce->units_per_task, reduce->kept_tiles.count * reduce->part_count);
    workspace *memory = nnc_workspace();
    memset(memory->centres, 0, (reduce->kept.step + LANES) * REAL_BYTES);
    for (int64_t unit = first; unit < end; unit++)
        reduce_unit(reduce, call->operands, unit, memory);
}

EXPORTED int VARIANT(reduce)(const nnc_reduce *reduce, char *const *operands) {
    int64_t units = reduce->kept_tiles.count * reduce->part_count;
    nnc_parallel_for(ceil_div(units, reduce->units_per_task), reduce_task,
                     &(kernel_call){reduce, operands});
    return NNC_OK;
}

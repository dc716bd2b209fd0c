// Quantises floats by their own ranges. A group is read twice, for its range and for its codes, and
// stays in the cache between the two unless it shares its range with the whole tensor.
#include "cpu/code_vectors.h"
#include "cpu/quantized_arguments.h"
#include "cpu/ranges.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { CODES, SCALES, ZEROS, X, RANGES };
enum { TASK_ELEMENTS = 8192 };

// The least and the greatest of some numbers and 0. Both are NaN if one of the numbers is.
typedef struct {
    float low, high;
} extremes;

typedef struct {
    const nnc_dynamic_quantization *plan;
    char *const *operands;
    int64_t groups_per_row, groups_per_task;
    bool finds_ranges, encodes;
    coding shared;
} job;

INLINE extremes extremes_of(const float *x, int64_t count, bool is_symmetric) {
    vec low = {0}, high = {0};
    mask nans = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_first(x + i, min64(LANES, count - i));
        nans |= is_nan(value);
        if (!is_symmetric) low = at_most(low, value);
        high = at_least(high, is_symmetric ? magnitude(value) : value);
    }
    if (any_lane(nans)) return (extremes){NAN, NAN};
    return (extremes){is_symmetric ? 0 : reduce_lanes(low, at_most), reduce_lanes(high, at_least)};
}

// Chooses the scale and the zero point of a range, and stores them as entry `index`.
INLINE coding store_coding(const job *work, int64_t index, extremes found, bool is_symmetric) {
    float scale = (found.high - found.low) / (is_symmetric ? 127 : 255);
    coding how = {scale == 0 ? 1 : scale, 0, is_symmetric ? NNC_INT8 : NNC_UINT8};
    if (!is_symmetric)
        how.zero =
            saturated(splat(-found.low / how.scale), how)[0] + ROUNDING_SHIFTER - ROUNDING_SHIFTER;
    ((float *)work->operands[SCALES])[index] = how.scale;
    ((uint8_t *)work->operands[ZEROS])[index] = (uint8_t)how.zero;
    return how;
}

INLINE void encode(char *codes, const float *x, int64_t count, coding how, bool is_symmetric) {
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = min64(LANES, count - i);
        vec steps = load_first(x + i, lanes) / how.scale;
        store_encoded(codes + i, is_symmetric ? at_least(steps, splat(-127)) : steps, lanes, how);
    }
}

INLINE void quantize_groups(const job *work, int64_t task, bool is_symmetric) {
    const nnc_dynamic_quantization *plan = work->plan;
    range groups = piece_of(plan->rows * work->groups_per_row, work->groups_per_task, task);
    int64_t row = groups.first / work->groups_per_row, nth = groups.first % work->groups_per_row;
    for (int64_t index = groups.first; index < end_of(groups); index++) {
        range part = piece_of(plan->length, plan->group, nth);
        int64_t first = row * plan->length + part.first;
        const float *x = (const float *)work->operands[X] + first;
        coding how = work->shared;
        if (work->finds_ranges) {
            extremes found = extremes_of(x, part.count, is_symmetric);
            if (work->encodes)
                how = store_coding(work, index, found, is_symmetric);
            else
                ((extremes *)work->operands[RANGES])[index] = found;
        }
        if (work->encodes) encode(work->operands[CODES] + first, x, part.count, how, is_symmetric);
        if (++nth == work->groups_per_row) nth = 0, row++;
    }
}

static void quantize_task(const void *argument, int64_t task) {
    const job *work = argument;
    work->plan->is_symmetric ? quantize_groups(work, task, true)
                             : quantize_groups(work, task, false);
}

EXPORTED int VARIANT(dynamic_quantize)(const nnc_dynamic_quantization *plan,
                                       char *const *operands) {
    job work = {
        .plan = plan, .operands = operands, .finds_ranges = true, .encodes = !plan->shares_range};
    work.groups_per_row = ceil_div(plan->length, plan->group);
    work.groups_per_task = ceil_div(TASK_ELEMENTS, plan->group);
    int64_t groups = plan->rows * work.groups_per_row,
            tasks = ceil_div(groups, work.groups_per_task);
    nnc_parallel_for(tasks, quantize_task, &work);
    if (!plan->shares_range) return NNC_OK;

    extremes whole = extremes_of((const float *)operands[RANGES], 2 * groups, false);
    work.shared = store_coding(&work, 0, whole, plan->is_symmetric);
    work.finds_ranges = false, work.encodes = true;
    nnc_parallel_for(tasks, quantize_task, &work);
    return NNC_OK;
}

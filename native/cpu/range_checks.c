// Checks that indices or other numbers lie in a range.
#include <stdatomic.h>
#include <stdio.h>

#include "cpu/ranges.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/messages.h"

enum { INDICES_PER_TASK = 16384 };

typedef struct {
    double least, greatest;
} extremes;

INLINE bool lie_within(extremes found, const nnc_index_range *bounds) {
    return found.least >= bounds->low && found.greatest < bounds->high;
}

static int report(const nnc_range_check *check, extremes found) {
    const nnc_index_range *bounds = &check->range;
    if (lie_within(found, bounds)) return NNC_OK;
    nnc_fault *fault = nnc_last_fault();
    double bad = found.least >= bounds->low ? found.greatest : found.least;
    if (*check->rule)
        snprintf(fault->message, sizeof fault->message, NNC_BROKEN_RULE_FORMAT, check->name,
                 check->rule, bad);
    else
        snprintf(fault->message, sizeof fault->message, NNC_BAD_INDEX_FORMAT, check->name,
                 bounds->low, bounds->high, bad);
    return NNC_BAD_INDEX;
}

EXPORTED int VARIANT(require_range)(const nnc_range_check *check, char *const *operands) {
    return report(check, (extremes){*(double *)operands[0], *(double *)operands[1]});
}

static extremes extremes_of(const int64_t *indices, range part) {
    int64_t least = INT64_MAX, greatest = INT64_MIN;
    for (int64_t i = part.first; i < end_of(part); i++) {
        least = min64(indices[i], least);
        greatest = indices[i] > greatest ? indices[i] : greatest;
    }
    return (extremes){(double)least, (double)greatest};
}

typedef struct {
    const nnc_index_check *arguments;
    const int64_t *indices;
    atomic_bool *has_failed;
} job;

static void check_task(const void *argument, int64_t task) {
    const job *work = argument;
    range part = piece_of(work->arguments->count, INDICES_PER_TASK, task);
    if (!lie_within(extremes_of(work->indices, part), &work->arguments->check.range))
        *work->has_failed = true;
}

EXPORTED int VARIANT(require_indices)(const nnc_index_check *arguments, char *const *operands) {
    atomic_bool has_failed = false;
    job work = {arguments, (const int64_t *)operands[0], &has_failed};
    nnc_parallel_for(ceil_div(arguments->count, INDICES_PER_TASK), check_task, &work);
    if (!has_failed) return NNC_OK;
    return report(&arguments->check, extremes_of(work.indices, (range){0, arguments->count}));
}

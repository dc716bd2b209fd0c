// Runs the row kernels of shared/rows.h. One thread takes a whole row, a vector at a time.
#include "cpu/iterator.h"
#include "cpu/transcendental.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/compensated_sum.h"

typedef struct {
    int64_t first, count;
} span;

#include "shared/row.h"

// Fewer than SHARED_ELEMENTS take too little time to involve another core. Beyond that, tasks are
// short, so that each thread gets nearly the rows that it has just computed.
enum { SHARED_ELEMENTS = 16384, TASK_ELEMENTS = 4096, PREFETCH_BYTES = 2048 };

INLINE vec fetch(const real *data, span at) {
    return at.count == LANES ? load(data + at.first) : load_first(data + at.first, at.count);
}

INLINE void put(real *data, span at, vec value) {
    if (at.count == LANES)
        store(data + at.first, value);
    else
        store_first(data + at.first, value, at.count);
}

INLINE void put_sum(const row *r, real *to, vec sum) {
    (void)r;
    *to = sum[0];
}

INLINE real as_number(vec sum) { return sum[0]; }

INLINE void prefetch_ahead(const row *r, int operand, span at) {
    __builtin_prefetch((const char *)(r->data[operand] + at.first) + PREFETCH_BYTES);
}

// Prefetches the next row during a slow pass that works in the cache. Rows mostly lie end to end,
// and a wrong guess is harmless. The prefetch stops at L2, since a long row would evict the current
// one from L1.
INLINE void prefetch_next_row(const row *r, int operand, span at) {
    __builtin_prefetch(r->data[operand] + r->length + at.first, 0, 2);
}

// Returns the elements after the row's last whole vector.
INLINE span tail_of(const row *r) {
    int64_t count = r->length & (LANES - 1);
    return (span){r->length - count, count};
}

INLINE void sweep(const row *r, pass *visit) {
    span tail = tail_of(r);
    for (int64_t first = 0; first < tail.first; first += LANES)
        visit(r, (span){first, LANES}, NULL);
    if (tail.count) visit(r, tail, NULL);
}

// Sums each of the `count` terms of a pass over the row. Taking two vectors at a time halves the
// dependency chain of additions.
INLINE void sum_along(const row *r, pass *visit, int count, vec *sums) {
    int64_t paired = r->length & -(2 * LANES), first = 0;
    compensated_sum so_far[MAX_SUMS] = {0};
    vec even[MAX_SUMS], odd[MAX_SUMS], plain[MAX_SUMS] = {0};
    for (;;) {
        for (int64_t end = min64(first + 2 * PLAIN_TERMS * LANES, paired); first < end;
             first += 2 * LANES) {
            visit(r, (span){first, LANES}, even);
            visit(r, (span){first + LANES, LANES}, odd);
            UNROLLED
                for (int i = 0; i < count; i++) plain[i] += even[i] + odd[i];
        }
        if (first == paired) break;
        UNROLLED
            for (int i = 0; i < count; i++)
                so_far[i] = compensated_add(so_far[i], plain[i]), plain[i] = splat(0);
    }
    for (; first < r->length; first += LANES) {
        span rest = {first, min64(LANES, r->length - first)};
        visit(r, rest, even);
        UNROLLED
            for (int i = 0; i < count; i++)
                plain[i] += choose(first_lanes(rest.count), even[i], splat(0));
    }
    UNROLLED
        for (int i = 0; i < count; i++)
            sums[i] = splat(reduce_lanes(compensated_value(so_far[i]) + plain[i], plus));
}

INLINE vec leading_sum(const row *r) {
    vec sum = load(r->data[SOURCE]);
    UNROLLED
        for (int first = LANES; first < LEADING_ELEMENTS; first += LANES)
            sum += load(r->data[SOURCE] + first);
    return splat(reduce_lanes(sum, plus));
}

// The source's greatest element, if it has no NaN.
INLINE vec row_maximum(const row *r) {
    const real *x = r->data[SOURCE];
    span tail = tail_of(r);
    vec even = choose(first_lanes(tail.count), fetch(x, tail), splat(-INFINITY)), odd = even;
    int64_t first = 0;
    for (; first + LANES < tail.first; first += 2 * LANES) {
        even = fast_max(even, load(x + first));
        odd = fast_max(odd, load(x + first + LANES));
    }
    if (first < tail.first) even = fast_max(even, load(x + first));
    return splat(reduce_lanes(fast_max(even, odd), fast_max));
}

INLINE int64_t rows_per_task(const nnc_rows *arguments) {
    bool is_shared = arguments->rows.count * arguments->length > SHARED_ELEMENTS;
    int64_t elements = is_shared ? TASK_ELEMENTS : SHARED_ELEMENTS;
    return ceil_div(elements, arguments->rows_per_part * arguments->length) *
           arguments->rows_per_part;
}

INLINE void run_rows(const kernel_call *call, int64_t task, void (*kernel)(row *)) {
    // A copy, which no store through an operand can change.
    const nnc_rows arguments = *(const nnc_rows *)call->arguments;
    int64_t first = task * rows_per_task(&arguments), part = first / arguments.rows_per_part,
            index = 0;
    iterator at;
    seek(&at, &arguments.rows, ROW_OPERANDS, first);
    for (int64_t left = min64(rows_per_task(&arguments), arguments.rows.count - first); left > 0;
         left--) {
        row r = row_at(&arguments, call->operands, at.offset, part, index);
        kernel(&r);
        advance(&at, &arguments.rows, ROW_OPERANDS);
        if (++index == arguments.rows_per_part) index = 0, part++;
    }
}

#define ROW_KERNEL(name)                                                                           \
    INLINE void row_##name(row *r);                                                                \
    static void task_##name(const void *job, int64_t task) { run_rows(job, task, row_##name); }    \
    EXPORTED int VARIANT(name)(const nnc_rows *arguments, char *const *operands) {                 \
        int64_t tasks = ceil_div(arguments->rows.count, rows_per_task(arguments));                 \
        nnc_parallel_for(tasks, task_##name, &(kernel_call){arguments, operands});                 \
        return NNC_OK;                                                                             \
    }                                                                                              \
    INLINE void row_##name(row *r)

#include "shared/rows.h"

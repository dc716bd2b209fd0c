// Runs the row kernels of shared/rows.h. A team of threads, either a warp or a block, shares each
// row.
#include "cuda/scalar.cuh"
#include "shared/row_arguments.h"

namespace VARIANT(rows) {

typedef int64_t span;

#include "shared/compensated_sum.h"
#include "shared/row.h"

static __shared__ real warp_totals[BLOCK / WARP];

static __host__ __device__ inline int64_t part_count(const nnc_rows &rows) {
    return ceil_div(rows.rows.count, rows.rows_per_part);
}

// A warp needs no barriers. A block takes rows that are long, or too few to fill a card with warps.
static __host__ __device__ inline int team_size(const nnc_rows &rows) {
    bool few = rows.rows.count < 4096 * rows.rows_per_part;
    return rows.length > (few ? BLOCK : 32 * WARP) ? BLOCK : WARP;
}

INLINE vec fetch(const real *data, span at) { return data[at]; }

INLINE void put(real *data, span at, vec value) { data[at] = value; }

// There is no prefetching on a GPU, where other warps hide the latency of memory.
INLINE void prefetch_ahead(const row *, int, span) {}

INLINE void prefetch_next_row(const row *, int, span) {}

INLINE real as_number(vec sum) { return sum; }

INLINE vec leading_sum(const row *r) {
    vec sum = 0;
    UNROLLED
        for (int at = 0; at < LEADING_ELEMENTS; at++) sum += r->data[SOURCE][at];
    return sum;
}

// Every member of the team ends with the same result.
INLINE vec combine_members(vec value, int team, vec (*combine)(vec, vec)) {
    UNROLLED
        for (int distance = 1; distance < WARP; distance *= 2)
            value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    if (team == WARP) return value;
    if (threadIdx.x % WARP == 0) warp_totals[threadIdx.x / WARP] = value;
    __syncthreads(); // all have written
    value = warp_totals[0];
    UNROLLED
        for (int warp = 1; warp < BLOCK / WARP; warp++) value = combine(value, warp_totals[warp]);
    __syncthreads(); // all have read
    return value;
}

// A thread handles the same elements in every pass, so it never reads another thread's results.
INLINE span first_place(int team) { return threadIdx.x & (team - 1); }

INLINE void put_sum(const row *r, real *to, vec sum) {
    if (first_place(team_size(*r->arguments)) == 0) *to = sum;
}

INLINE void sweep(const row *r, pass *visit) {
    int team = team_size(*r->arguments);
    for (span at = first_place(team); at < r->length; at += team) visit(r, at, nullptr);
}

INLINE void sum_along(const row *r, pass *visit, int count, vec *sums) {
    int team = team_size(*r->arguments);
    compensated_sum so_far[MAX_SUMS] = {};
    for (span at = first_place(team); at < r->length;) {
        vec plain[MAX_SUMS] = {}, terms[MAX_SUMS];
        for (span end = min64(at + PLAIN_TERMS * team, r->length); at < end; at += team) {
            visit(r, at, terms);
            UNROLLED
                for (int i = 0; i < count; i++) plain[i] += terms[i];
        }
        UNROLLED
            for (int i = 0; i < count; i++) so_far[i] = compensated_add(so_far[i], plain[i]);
    }
    UNROLLED
        for (int i = 0; i < count; i++)
            sums[i] = combine_members(compensated_value(so_far[i]), team, plus);
}

INLINE vec row_maximum(const row *r) {
    int team = team_size(*r->arguments);
    vec row_max = REAL_LOWEST;
    for (span at = first_place(team); at < r->length; at += team)
        row_max = maximum(row_max, r->data[SOURCE][at]);
    return combine_members(row_max, team, maximum);
}

template <class Kernel>
KERNEL rows_kernel(JOB(nnc_rows) job) {
    const nnc_rows &rows = job.arguments;
    int team = team_size(rows), teams = BLOCK / team;
    EACH_BLOCK (block, ceil_div(part_count(rows), teams)) {
        int64_t part = block * teams + threadIdx.x / team, first = part * rows.rows_per_part;
        for (int64_t index = 0; index < min64(rows.rows_per_part, rows.rows.count - first);
             index++) {
            int64_t offsets[ROW_OPERANDS] = {};
            locate(rows.rows, first + index, offsets);
            row r = row_at(&rows, job.operands, offsets, part, index);
            Kernel::run(&r);
        }
    }
}

#define ROW_KERNEL(name)                                                                           \
    INLINE void row_##name(row *r);                                                                \
    struct name##_kernel {                                                                         \
        INLINE void run(row *r) { row_##name(r); }                                                 \
    };                                                                                             \
    EXPORTED int VARIANT(name)(const nnc_rows *rows, char *const *operands) {                      \
        int64_t blocks = ceil_div(part_count(*rows), BLOCK / team_size(*rows));                    \
        return launch(rows_kernel<name##_kernel>, blocks, *rows, operands);                        \
    }                                                                                              \
    INLINE void row_##name(row *r)

#include "shared/rows.h"

} // namespace

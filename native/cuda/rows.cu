// Runs the row kernels of shared/rows.h. A team of threads, either a warp or a block, shares each
// row.
//
// A row that fits is staged in shared memory. It is then read and written only once, in vectors and
// in its own dtype, and a product's bias and residual are added on the way in.
#include "cuda/fused_arguments.h"
#include "cuda/packets.cuh"
#include "cuda/teams.cuh"

namespace VARIANT(rows) {

typedef int64_t span;

#include "shared/compensated_sum.h"
#include "shared/row.h"

enum { FIRST = ROW_OPERANDS, SECOND, SUM, STAGED_OPERANDS };

struct planned_rows : nnc_rows {
    int team;
    nnc_dtype dtypes[STAGED_OPERANDS];
};

static __host__ __device__ inline int64_t part_count(const nnc_rows &rows) {
    return ceil_div(rows.rows.count, rows.rows_per_part);
}

INLINE int team_of(const row *r) { return static_cast<const planned_rows *>(r->arguments)->team; }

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

// A thread handles the same elements in every pass, so it never reads another thread's results.
INLINE span first_place(int team) { return threadIdx.x & (team - 1); }

INLINE void put_sum(const row *r, real *to, vec sum) {
    if (first_place(team_of(r)) == 0) *to = sum;
}

INLINE void sweep(const row *r, pass *visit) {
    int team = team_of(r);
    for (span at = first_place(team); at < r->length; at += team) visit(r, at, nullptr);
}

INLINE void sum_along(const row *r, pass *visit, int count, vec *sums) {
    int team = team_of(r);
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
    int team = team_of(r);
    vec row_max = REAL_LOWEST;
    for (span at = first_place(team); at < r->length; at += team)
        row_max = maximum(row_max, r->data[SOURCE][at]);
    return combine_members(row_max, team, maximum);
}

template <class Kernel> KERNEL_IN(3) rows_kernel(JOB(planned_rows) job) {
    const planned_rows &rows = job.arguments;
    int team = rows.team, teams = BLOCK / team;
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

// A warp needs no barriers. A block takes rows that are long, or too few to fill a card with warps.
static planned_rows plan(const nnc_rows &rows) {
    bool few = rows.rows.count < 4096 * rows.rows_per_part;
    return {rows, rows.length > (few ? BLOCK : 32 * WARP) ? BLOCK : WARP, {}};
}

#define ROW_KERNEL(name)                                                                           \
    INLINE void row_##name(row *r);                                                                \
    struct name##_kernel {                                                                         \
        INLINE void run(row *r) { row_##name(r); }                                                 \
    };                                                                                             \
    EXPORTED int VARIANT(name)(const nnc_rows *rows, char *const *operands) {                      \
        planned_rows planned = plan(*rows);                                                        \
        int64_t blocks = ceil_div(part_count(*rows), BLOCK / planned.team);                        \
        return launch(rows_kernel<name##_kernel>, blocks, planned, operands);                      \
    }                                                                                              \
    INLINE void row_##name(row *r)

#include "shared/rows.h"

#ifdef NNC_REAL_F32
#include "cuda/staged_rows.cuh"
#endif

} // namespace

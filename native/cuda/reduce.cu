// Reductions of any view, in a fixed order. `real` is the wide type that they accumulate in.
#include "cuda/scalar.cuh"

namespace VARIANT(reducing) {

#include "shared/compensated_sum.h"

enum { OUTPUT, X, Y, CENTRE, OPERANDS };
constexpr int TERMS = NNC_CUDA_TERMS;

struct term_inputs {
    vec x, y, centre, position;
};

static __shared__ real exchange[BLOCK];

// A butterfly all-reduce, which leaves the team's total in every member. It uses shuffles within a
// warp, and shared memory between warps.
template <class Reducer> INLINE real combine_team(real value, int team, int spacing) {
    for (int distance = spacing; distance < spacing * team; distance *= 2) {
        real other;
        if (distance < WARP) {
            other = __shfl_xor_sync(0xffffffffu, value, distance);
        } else {
            exchange[threadIdx.x] = value;
            __syncthreads(); // all have written
            other = exchange[threadIdx.x ^ distance];
            __syncthreads(); // all have read
        }
        value = Reducer::combine(value, other);
    }
    return value;
}

template <class Reducer>
INLINE void reduce_own_terms(const job<nnc_cuda_reduce> &job, const int64_t (&kept)[OPERANDS],
                             int64_t part, int member, real (&totals)[Reducer::RESULTS]) {
    const nnc_cuda_reduce &reduce = job.arguments;
    real centre = job.operands[CENTRE]
                      ? read_element(job.operands[CENTRE] + kept[CENTRE], reduce.dtypes[CENTRE])
                      : 0;
    if (reduce.needs_finite_centre && centre - centre != 0) centre = 0;
    compensated_sum so_far[Reducer::RESULTS];
    UNROLLED
        for (int r = 0; r < Reducer::RESULTS; r++) so_far[r] = {Reducer::identity(), 0};
    int64_t end = min64((part + 1) * reduce.rounds_per_part, reduce.rounds.count);
    for (int64_t round = part * reduce.rounds_per_part; round < end; round++) {
        int64_t offsets[CENTRE] = {0, kept[X], kept[Y]}, position = round;
        locate(reduce.rounds, round, offsets);
        int64_t piece =
            reduce.rounds.rank > 1 ? next_digit(position, reduce.rounds.axes[0].size) : round;
        int64_t first = piece * reduce.team * TERMS + member;
        int left = (int)min64(reduce.reduced.size - first, reduce.team * TERMS);
        int count = left > 0 ? (left + reduce.team - 1) / reduce.team : 0;

        real inputs[Reducer::INPUTS][TERMS];
        UNROLLED
            for (int s = 0; s < Reducer::INPUTS; s++) {
                int64_t stride = reduce.reduced.strides[X + s];
                read_several(inputs[s], job.operands[X + s] + offsets[X + s] + member * stride,
                             reduce.team * stride, count, reduce.dtypes[X + s]);
            }
        UNROLLED
            for (int r = 0; r < Reducer::RESULTS; r++) {
                real group = Reducer::identity();
                UNROLLED
                    for (int i = 0; i < TERMS; i++) {
                        term_inputs at = {inputs[0][i], inputs[Reducer::INPUTS - 1][i], centre,
                                          (real)(first + i * reduce.team)};
                        if (i < count) group = Reducer::combine(group, Reducer::term(at, r));
                    }
                so_far[r] = Reducer::COMPENSATES
                                ? compensated_add(so_far[r], group)
                                : compensated_sum{Reducer::combine(so_far[r].total, group), 0};
            }
    }
    UNROLLED
        for (int r = 0; r < Reducer::RESULTS; r++) totals[r] = compensated_value(so_far[r]);
}

template <class Reducer>
KERNEL_IN(Reducer::INPUTS + Reducer::RESULTS > 2 ? 2 : 3)
reduce_kernel(JOB(nnc_cuda_reduce) job) {
    const nnc_cuda_reduce &reduce = job.arguments;
    int thread = (int)threadIdx.x, outputs = BLOCK / reduce.team;
    int member = thread / reduce.spacing % reduce.team;
    int slot = reduce.spacing == 1 ? thread / reduce.team : thread % reduce.spacing;
    int64_t groups = ceil_div(reduce.kept.count, outputs);
    EACH_BLOCK (block, groups * reduce.part_count) {
        int64_t part = block, output = next_digit(part, groups) * outputs + slot,
                kept[OPERANDS] = {};
        bool exists = output < reduce.kept.count;
        if (exists) locate(reduce.kept, output, kept);
        real totals[Reducer::RESULTS];
        if (exists) reduce_own_terms<Reducer>(job, kept, part, member, totals);
        UNROLLED
            for (int r = 0; r < Reducer::RESULTS; r++) {
                real total = combine_team<Reducer>(exists ? totals[r] : Reducer::identity(),
                                                   reduce.team, reduce.spacing);
                if (!exists || member != 0) continue;
#ifdef NNC_REAL_F64
                if (reduce.divisor != 1) total /= reduce.divisor;
                if (reduce.takes_root) total = sqrt(total);
#endif
                int64_t offset =
                    kept[OUTPUT] + part * reduce.part_stride + r * reduce.result_stride;
                write_element(job.operands[OUTPUT] + offset, reduce.dtypes[OUTPUT], total);
            }
    }
}

template <class Reducer>
static int launch_reducer(const nnc_cuda_reduce &reduce, char *const *operands) {
    int64_t blocks = ceil_div(reduce.kept.count, BLOCK / reduce.team) * reduce.part_count;
    return launch(reduce_kernel<Reducer>, blocks, reduce, operands);
}

enum {
    COMPENSATES_plus = REAL_DTYPE == NNC_FLOAT64,
    COMPENSATES_times = 0,
    COMPENSATES_maximum = 0,
    COMPENSATES_minimum = 0
};

#define REDUCER(name, inputs, combiner, identity_value)                                            \
    INLINE vec term_##name(term_inputs at);                                                        \
    struct name##_reducer {                                                                        \
        static constexpr int INPUTS = inputs, RESULTS = 1, COMPENSATES = COMPENSATES_##combiner;   \
        INLINE vec identity() { return identity_value; }                                           \
        INLINE vec combine(vec a, vec b) { return combiner(a, b); }                                \
        INLINE vec term(term_inputs at, int) { return term_##name(at); }                           \
    };                                                                                             \
    EXPORTED int VARIANT(reducer_##name)(const nnc_cuda_reduce *reduce, char *const *operands) {   \
        return launch_reducer<name##_reducer>(*reduce, operands);                                  \
    }                                                                                              \
    INLINE vec term_##name(term_inputs at)

#include "shared/reducers.h"

#ifdef NNC_REAL_F64
// The sums of a normalisation in one pass: two of x, and with four also those of its gradient.
template <int COUNT> struct moments_reducer : sum_reducer {
    static constexpr int INPUTS = COUNT / 2, RESULTS = COUNT;
    INLINE vec term(term_inputs at, int result) {
        if (result < 2) return result == 0 ? term_deviations(at) : term_squares(at);
        return result == 2 ? term_weights(at) : term_products(at);
    }
};

EXPORTED int VARIANT(reducer_deviations_squares)(const nnc_cuda_reduce *reduce,
                                                 char *const *operands) {
    return launch_reducer<moments_reducer<2>>(*reduce, operands);
}

EXPORTED int VARIANT(reducer_deviations_squares_weights_products)(const nnc_cuda_reduce *reduce,
                                                                  char *const *operands) {
    return launch_reducer<moments_reducer<4>>(*reduce, operands);
}
#endif

} // namespace

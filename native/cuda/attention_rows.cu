// The softmax between attention's two matrix products, and its gradient, in one pass each.
//
// cuBLAS leaves the scores in float32. A team reads a row of them once, applies the scale and the
// masks, and writes the weights in the dtype that the next product takes. Meanwhile the row stays
// in shared memory, or if it is too long for that, in its own place. The rows of scores and weights
// are padded to whole groups, and a thread meets the same groups in every loop.
#include "cuda/fused_arguments.h"
#include "cuda/packets.cuh"
#include "cuda/teams.cuh"

namespace VARIANT(attention_rows) {

#include "cuda/attention.cuh"

// The forward writes WEIGHTS and TOTALS. The backward also has the gradients of the weights and the
// scores, and may leave out WEIGHTS.
enum { SCORES = OWN_OPERANDS, WEIGHTS, TOTALS, DWEIGHTS, DSCORES, Y, OPERANDS };
constexpr int WIDTH = 4;
typedef packet<real, WIDTH> group;

struct planned_softmax {
    nnc_cuda_attention attention;
    int team;
    bool is_staged;
};

struct score_row {
    const nnc_cuda_attention &attention;
    char *starts[OPERANDS];
    int visible, groups, member, team;
    group *values, *dweights;
};

#define EACH_GROUP(at, r) for (int at = r.member; at < r.groups; at += r.team)

INLINE bool is_kept(const score_row &r, int key) {
    return !r.starts[KEEP] || r.starts[KEEP][key * r.attention.key_strides[KEEP]];
}

INLINE void store(const score_row &r, int operand, int at, group values) {
    float_line(r.starts[operand], r.groups * WIDTH, r.attention.dtypes[operand])
        .store(at * WIDTH, values);
}

// Leaves the masked scores in `values`, and returns their maximum.
INLINE real mask_scores(const score_row &r) {
    const nnc_cuda_attention &attention = r.attention;
    line biases = {r.starts[BIAS], attention.key_strides[BIAS], r.visible, attention.dtypes[BIAS]};
    real row_max = REAL_LOWEST;
    EACH_GROUP(at, r) {
        group scores = {}, bias = {};
        if (at * WIDTH < r.visible) {
            scores = ((const group *)r.starts[SCORES])[at];
            if (biases.start) bias = biases.load<WIDTH>(at * WIDTH);
        }
        UNROLLED
            for (int i = 0; i < WIDTH; i++) {
                int key = at * WIDTH + i;
                real &score = scores.lanes[i];
                if (key >= r.visible)
                    score = REAL_LOWEST;
                else
                    score = (is_kept(r, key) ? score * attention.scale : attention.fill) +
                            bias.lanes[i];
                row_max = maximum(row_max, score);
            }
        r.values[at] = scores;
    }
    return combine_members(row_max, r.team, maximum);
}

// Replaces the scores by their exponentials, and returns their sum.
INLINE real take_exponentials(const score_row &r, real row_max) {
    real total = 0;
    EACH_GROUP(at, r) {
        group values = r.values[at];
        UNROLLED
            for (int i = 0; i < WIDTH; i++)
                total += values.lanes[i] = formula_guarded_attention_exp(values.lanes[i], row_max);
        r.values[at] = values;
    }
    total = combine_members(total, r.team, plus);
    return row_max < REAL_HIGHEST ? total : NAN;
}

INLINE group weights_at(const score_row &r, int at, real factor) {
    group weights = r.values[at];
    UNROLLED
        for (int i = 0; i < WIDTH; i++) weights.lanes[i] *= factor;
    return weights;
}

// The scores' gradients include the scale, so the products for dq and dk need none.
INLINE void differentiate(const score_row &r, real factor) {
    real weighted = 0;
    EACH_GROUP(at, r) {
        group weights = weights_at(r, at, factor),
              dweights = ((const group *)r.starts[DWEIGHTS])[at];
        UNROLLED
            for (int i = 0; i < WIDTH; i++)
                if (at * WIDTH + i < r.attention.keys)
                    weighted = multiply_add(weights.lanes[i], dweights.lanes[i], weighted);
        r.dweights[at] = dweights;
    }
    weighted = combine_members(weighted, r.team, plus);
    EACH_GROUP(at, r) {
        group weights = weights_at(r, at, factor), dscores = r.dweights[at];
        UNROLLED
            for (int i = 0; i < WIDTH; i++) {
                int key = at * WIDTH + i;
                real dscore =
                    formula_softmax_gradient(dscores.lanes[i], weights.lanes[i], weighted);
                dscores.lanes[i] =
                    key < r.visible && is_kept(r, key) ? dscore * r.attention.scale : 0;
            }
        store(r, DSCORES, at, dscores);
    }
}

template <bool DIFFERENTIATES> KERNEL_IN(3) softmax_kernel(JOB(planned_softmax) job) {
    const nnc_cuda_attention &attention = job.arguments.attention;
    int team = job.arguments.team, teams = BLOCK / team, own_team = (int)threadIdx.x / team;
    int groups = (int)ceil_div(attention.keys, WIDTH);
    EACH_BLOCK (block, ceil_div(attention.rows.count, teams)) {
        int64_t row = block * teams + own_team, offsets[OPERANDS] = {};
        if (row >= attention.rows.count)
            continue; // only whole warps leave, and only if teams are warps
        locate(attention.rows, row, offsets);
        score_row r = {attention,
                       {},
                       (int)visible_keys(attention, row),
                       groups,
                       (int)threadIdx.x % team,
                       team,
                       nullptr,
                       nullptr};
        UNROLLED
            for (int i = 0; i < OPERANDS; i++)
                r.starts[i] = job.operands[i] ? job.operands[i] + offsets[i] : nullptr;
        group *staged = (group *)dynamic_shared() + own_team * groups;
        r.values = job.arguments.is_staged ? staged : (group *)r.starts[SCORES];
        r.dweights =
            job.arguments.is_staged ? staged + teams * groups : (group *)r.starts[DWEIGHTS];

        real total = take_exponentials(r, mask_scores(r));
        real factor = normalised(1, total, attention.guard);
        if (r.starts[TOTALS] && r.member == 0) *(real *)r.starts[TOTALS] = total;
        if (DIFFERENTIATES) differentiate(r, factor);
        if (r.starts[WEIGHTS]) EACH_GROUP(at, r) store(r, WEIGHTS, at, weights_at(r, at, factor));
    }
}

EXPORTED int VARIANT(attention_softmax)(const nnc_cuda_attention *attention,
                                        char *const *operands) {
    bool differentiates = operands[DSCORES], few = attention->rows.count < 4096;
    size_t row_bytes = ceil_div(attention->keys, WIDTH) * sizeof(group) * (1 + differentiates);
    // With more than 32 KiB for each block, too few warps would run at a time.
    bool takes_warps =
        BLOCK / WARP * row_bytes <= 32 << 10 && !(few && attention->keys > 2 * BLOCK);
    planned_softmax planned = {*attention, takes_warps ? WARP : BLOCK,
                               row_bytes <= NNC_CUDA_SHARED_BYTES};
    int teams = BLOCK / planned.team;
    return launch(differentiates ? softmax_kernel<true> : softmax_kernel<false>,
                  ceil_div(attention->rows.count, teams), planned, operands,
                  planned.is_staged ? teams * row_bytes : 0);
}

// A query that sees no key gives zeros, even though its weights of 0 have met a NaN among the
// values. Here Y's stride among `key_strides` is that of its features.
KERNEL clear_kernel(JOB(nnc_cuda_attention) job) {
    const nnc_cuda_attention &attention = job.arguments;
    EACH_THREAD (row, attention.rows.count) {
        int64_t offsets[OPERANDS] = {};
        locate(attention.rows, row, offsets);
        if (*(const real *)(job.operands[TOTALS] + offsets[TOTALS]) != 0) continue;
        for (int feature = 0; feature < attention.value_depth; feature++)
            write_element(job.operands[Y] + offsets[Y] + feature * attention.key_strides[Y],
                          attention.dtypes[Y], 0);
    }
}

EXPORTED int VARIANT(clear_hidden_queries)(const nnc_cuda_attention *attention,
                                           char *const *operands) {
    return launch(clear_kernel, ceil_div(attention->rows.count, BLOCK), *attention, operands);
}

} // namespace

// All that batch norm does for each channel in training, between its pass of sums and its map.
// A warp adds up a channel's partial sums, and its first lane does the rest.
#include "cuda/fused_arguments.h"
#include "cuda/teams.cuh"

namespace VARIANT(batch_norm) {

#include "cuda/formulas.cuh"
#include "shared/compensated_sum.h"

// The sums are of differences from FIRST_X, if that is finite. The operands from CENTRE on are
// outputs, and all from SCALE on are optional. The backward has the gradients of scale and bias in
// the places of the new running statistics.
enum { SUMS, FIRST_X, SCALE, MEAN, VAR, CENTRE, FACTOR, DY_MEAN, DY_SLOPE, NEW_MEAN, NEW_VAR };
enum { DSCALE = NEW_MEAN, DBIAS = NEW_VAR };
enum { DEVIATIONS, SQUARES, WEIGHTS, PRODUCTS, SUM_COUNT };

KERNEL statistics_kernel(JOB(nnc_cuda_batch_norm) job) {
    const nnc_cuda_batch_norm &norm = job.arguments;
    EACH_BLOCK (block, ceil_div(norm.channels.size, BLOCK / WARP)) {
        int64_t channel = block * (BLOCK / WARP) + threadIdx.x / WARP;
        if (channel >= norm.channels.size) continue;
        auto place = [&](int i) { return job.operands[i] + channel * norm.channels.strides[i]; };
        auto read = [&](int i) { return read_element(place(i), norm.dtypes[i]); };
        auto write = [&](int i, real value) {
            if (job.operands[i]) write_element(place(i), norm.dtypes[i], value);
        };

        real sums[SUM_COUNT] = {};
        for (int64_t part = threadIdx.x % WARP; part < norm.part_count; part += WARP) {
            const char *partial = place(SUMS) + part * norm.part_stride;
            UNROLLED
                for (int i = 0; i < SUM_COUNT; i++)
                    if (i < WEIGHTS || norm.has_gradient)
                        sums[i] += *(const real *)(partial + i * norm.result_stride);
        }
        UNROLLED
            for (int i = 0; i < SUM_COUNT; i++)
                if (i < WEIGHTS || norm.has_gradient)
                    sums[i] = combine_members(sums[i], WARP, plus);
        if (threadIdx.x % WARP) continue;

        real moments[2], count = norm.count;
        formula_mean_and_variance(moments, formula_finite_or_zero(read(FIRST_X)), sums[DEVIATIONS],
                                  sums[SQUARES], count, count);
        real mean = moments[0], variance = moments[1];
        real inverse = formula_inverse_deviation(variance, norm.epsilon);
        write(CENTRE, mean);
        write(FACTOR, job.operands[SCALE] ? inverse * read(SCALE) : inverse);
        if (norm.has_gradient) {
            real weighted = inverse * formula_recentred_products(sums[PRODUCTS], sums[DEVIATIONS],
                                                                 sums[WEIGHTS], count);
            write(DY_MEAN, sums[WEIGHTS] / count);
            write(DY_SLOPE, weighted * inverse / count);
            write(DSCALE, weighted);
            write(DBIAS, sums[WEIGHTS]);
            continue;
        }
        real kept = 1 - norm.momentum, unbiased = count / maximum(count - 1, 1);
        if (job.operands[MEAN]) write(NEW_MEAN, formula_add(read(MEAN), mean, kept, norm.momentum));
        if (job.operands[VAR])
            write(NEW_VAR, formula_add(read(VAR), variance, kept, norm.momentum * unbiased));
    }
}

EXPORTED int VARIANT(batch_statistics)(const nnc_cuda_batch_norm *norm, char *const *operands) {
    return launch(statistics_kernel, ceil_div(norm->channels.size, BLOCK / WARP), *norm, operands);
}

} // namespace

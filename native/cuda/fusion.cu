// A fused element-wise pass. Each thread interprets the pass's steps on a group of four elements.
//
// Registers cannot be indexed by a variable, so the values lie in slots of shared memory. A thread
// touches only its own group of each slot, and so needs no barrier.
#include "cuda/fused_arguments.h"
#include "cuda/packets.cuh"

namespace VARIANT(fusing) {

#include "cuda/formulas.cuh"
#include "cuda/opcodes.cuh"

constexpr int WIDTH = 4;
// This many inputs are loaded together, so that their latencies overlap.
constexpr int LOADS = 4;
typedef packet<real, WIDTH> group;

struct planned_pass {
    nnc_cuda_fused pass;
    int64_t groups; // along the inner axis
    uint32_t packed;
};

INLINE group &slot(int number) { return ((group *)dynamic_shared())[number * BLOCK + threadIdx.x]; }

INLINE group rounded(group values, nnc_dtype dtype) {
    if (is_narrow_float(dtype)) return widened(in_pairs(values, dtype), dtype);
    UNROLLED
        for (int lane = 0; lane < WIDTH; lane++) values.lanes[lane] = values.lanes[lane] != 0;
    return values; // the planner allows only floats and bool
}

INLINE void take_step(const nnc_cuda_fused_step &step) {
    group &result = slot(step.slots[0]);
    if (step.opcode == NNC_CUDA_OP_rounding) result = rounded(result, (nnc_dtype)step.dtype);
    with_formula((nnc_cuda_opcode)step.opcode, [&](auto formula) {
        typedef decltype(formula) Formula;
        static_assert(Formula::OUTPUTS == 1 && Formula::INPUTS < sizeof step.slots &&
                          Formula::ARITY - Formula::INPUTS <= sizeof step.scalars / sizeof(float),
                      "a step has no room for this formula");
        group inputs[Formula::INPUTS], output;
        UNROLLED
            for (int i = 0; i < Formula::INPUTS; i++) inputs[i] = slot(step.slots[1 + i]);
        UNROLLED
            for (int lane = 0; lane < WIDTH; lane++) {
                vec arguments[Formula::ARITY];
                UNROLLED
                    for (int i = 0; i < Formula::INPUTS; i++) arguments[i] = inputs[i].lanes[lane];
                UNROLLED
                    for (int i = Formula::INPUTS; i < Formula::ARITY; i++)
                        arguments[i] = step.scalars[i - Formula::INPUTS];
                Formula::apply(&output.lanes[lane], arguments);
            }
        result = output;
    });
}

KERNEL fused_kernel(JOB(planned_pass) job) {
    const nnc_cuda_fused &pass = job.arguments.pass;
    EACH_THREAD (item, job.arguments.groups * pass.outer.count) {
        int64_t row = item, offsets[NNC_LOOP_OPERANDS];
        int64_t first = WIDTH * (pass.outer.rank ? next_digit(row, job.arguments.groups) : item);
        UNROLLED
            for (int i = 0; i < NNC_LOOP_OPERANDS; i++) offsets[i] = first * pass.inner.strides[i];
        locate(pass.outer, row, offsets);
        int count = (int)min64(WIDTH, pass.inner.size - first);
        uint32_t packed = count == WIDTH ? job.arguments.packed : 0;

        UNROLLED
            for (int base = 0; base < NNC_LOOP_OPERANDS; base += LOADS) {
                group loaded[LOADS] = {};
                UNROLLED
                    for (int i = base; i < base + LOADS; i++)
                        if (i >= pass.output_count && i < pass.operand_count)
                            loaded[i - base] = load_group<WIDTH>(job.operands[i] + offsets[i],
                                                                 pass.inner.strides[i], count,
                                                                 pass.dtypes[i], packed >> i & 1);
                UNROLLED
                    for (int i = base; i < base + LOADS; i++)
                        if (i >= pass.output_count && i < pass.operand_count)
                            slot(i) = loaded[i - base];
            }
        for (int i = 0; i < pass.step_count; i++) take_step(pass.steps[i]);
        UNROLLED
            for (int i = 0; i < NNC_LOOP_OPERANDS; i++)
                if (i < pass.output_count)
                    store_group<WIDTH>(job.operands[i] + offsets[i], pass.inner.strides[i], count,
                                       pass.dtypes[i], packed >> i & 1, slot(i));
    }
}

EXPORTED int VARIANT(fused)(const nnc_cuda_fused *pass, char *const *operands) {
    planned_pass planned = {*pass, ceil_div(pass->inner.size, WIDTH),
                            packed_operands(pass->inner, pass->outer, pass->dtypes, operands,
                                            pass->operand_count, WIDTH)};
    return launch(fused_kernel, ceil_div(planned.groups * pass->outer.count, BLOCK), planned,
                  operands, pass->slot_count * BLOCK * sizeof(group));
}

} // namespace

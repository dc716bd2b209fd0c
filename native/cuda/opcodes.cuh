// Turns an nnc_cuda_opcode into its formula. Include this after formulas.cuh.
#pragma once

// Calls `visit` with the struct of a formula. The compiler checks that every opcode has a case.
template <class Visitor> INLINE void with_formula(nnc_cuda_opcode opcode, Visitor visit) {
#define CASE(name)                                                                                 \
    case NNC_CUDA_OP_##name: return visit(name##_formula());
    switch (opcode) {
    case NNC_CUDA_OP_none:
    case NNC_CUDA_OP_rounding:
        return;
        CASE(add)
        CASE(sub)
        CASE(mul)
        CASE(scale)
        CASE(affine)
        CASE(ewsum)
        CASE(ewprod)
        CASE(divide)
        CASE(divide_by)
        CASE(reciprocal)
        CASE(neg)
        CASE(abs)
        CASE(min)
        CASE(max)
        CASE(clamp)
        CASE(floor)
        CASE(round)
        CASE(ewexp)
        CASE(ewexp_gradient)
        CASE(ewlog)
        CASE(ewlog_gradient)
        CASE(ewsqrt)
        CASE(ewsqrt_gradient)
        CASE(erf)
        CASE(divisor_gradient)
        CASE(clamp_gradient)
        CASE(equal)
        CASE(not_equal)
        CASE(less)
        CASE(less_equal)
        CASE(where)
        CASE(masked_fill)
        CASE(floored_sum_2)
        CASE(floored_sum_3)
        CASE(normalize)
        CASE(prelu)
        CASE(relu)
        CASE(relu_gradient)
        CASE(leaky_relu)
        CASE(leaky_relu_gradient)
        CASE(tanh)
        CASE(tanh_gradient)
        CASE(sigmoid)
        CASE(sigmoid_gradient)
        CASE(swish)
        CASE(swish_gradient)
        CASE(gelu)
        CASE(gelu_gradient)
        CASE(gelu_tanh)
        CASE(gelu_tanh_gradient)
        CASE(hard_sigmoid)
        CASE(hard_sigmoid_gradient)
        CASE(hard_swish)
        CASE(hard_swish_gradient)
    }
#undef CASE
}

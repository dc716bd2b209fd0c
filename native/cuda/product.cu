// Short contractions that are no matrix product, such as depthwise convolutions.
#include "cuda/scalar.cuh"

namespace VARIANT(products) {

enum { C, A, B, OPERANDS };

KERNEL product_kernel(JOB(nnc_cuda_product) job) {
    const nnc_cuda_product &product = job.arguments;
    const nnc_axis &inner = product.inner_depth;
    EACH_THREAD (item, product.kept.count) {
        int64_t kept[OPERANDS] = {};
        locate(product.kept, item, kept);
        real sum = 0;
        for (int64_t run = 0; run < product.outer_depth.count; run++) {
            int64_t offsets[OPERANDS] = {0, kept[A], kept[B]};
            locate(product.outer_depth, run, offsets);
            const char *a = job.operands[A] + offsets[A], *b = job.operands[B] + offsets[B];
            for (int k = 0; k < (int)inner.size; k++)
                sum = multiply_add(*(const real *)(a + k * inner.strides[A]),
                                   *(const real *)(b + k * inner.strides[B]), sum);
        }
        *(real *)(job.operands[C] + kept[C]) = sum;
    }
}

EXPORTED int VARIANT(product)(const nnc_cuda_product *product, char *const *operands) {
    return launch(product_kernel, ceil_div(product->kept.count, BLOCK), *product, operands);
}

} // namespace

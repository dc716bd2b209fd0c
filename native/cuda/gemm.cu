// Matrix products by cuBLAS.
#include "cuda/queue.cuh"

static blas_status prepare_handle(nnc_cuda_queue &queue, const nnc_cublas *cublas) {
    if (queue.blas) return 0;
    blas_handle handle;
    if (blas_status status = cublas->cublasCreate_v2(&handle)) return status;
    blas_status status = cublas->cublasSetStream_v2(handle, queue.stream);
    // Without this, partial sums of 16-bit products might be rounded to 16 bits.
    if (!status)
        status =
            cublas->cublasSetMathMode(handle, NNC_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    if (status) {
        cublas->cublasDestroy_v2(handle);
        return status;
    }
    queue.destroy_blas = cublas->cublasDestroy_v2;
    queue.blas = handle;
    return 0;
}

static blas_status multiply(blas_handle handle, const nnc_cuda_gemm &g, char *const *operands) {
    static const float FLOATS[] = {0, 1};
    static const double DOUBLES[] = {0, 1};
    bool wide = g.compute == NNC_CUBLAS_COMPUTE_64F;
    const void *alpha = wide ? (const void *)&DOUBLES[1] : &FLOATS[1];
    const void *beta = wide ? (const void *)&DOUBLES[g.accumulates] : &FLOATS[g.accumulates];
    if (g.batch == 1)
        return g.cublas->cublasGemmEx_64(handle, g.a.operation, g.b.operation, g.m, g.n, g.k, alpha,
                                         operands[1], g.a.type, g.a.leading, operands[2], g.b.type,
                                         g.b.leading, beta, operands[0], g.c.type, g.c.leading,
                                         g.compute, NNC_CUBLAS_GEMM_DEFAULT);
    return g.cublas->cublasGemmStridedBatchedEx_64(
        handle, g.a.operation, g.b.operation, g.m, g.n, g.k, alpha, operands[1], g.a.type,
        g.a.leading, g.a.batch_stride, operands[2], g.b.type, g.b.leading, g.b.batch_stride, beta,
        operands[0], g.c.type, g.c.leading, g.c.batch_stride, g.batch, g.compute,
        NNC_CUBLAS_GEMM_DEFAULT);
}

EXPORTED int nnc_gemm(const nnc_cuda_gemm *gemm, char *const *operands) {
    nnc_cuda_queue &queue = current_queue();
    std::lock_guard<std::mutex> turn(queue.blas_turn);
    blas_status status = prepare_handle(queue, gemm->cublas);
    if (!status) status = multiply(queue.blas, *gemm, operands);
    if (!status) return NNC_OK;
    return fail(status == NNC_CUBLAS_STATUS_ALLOC_FAILED ? NNC_NO_MEMORY : NNC_DEVICE_FAILED,
                "cuBLAS reports %s", gemm->cublas->cublasGetStatusName(status));
}

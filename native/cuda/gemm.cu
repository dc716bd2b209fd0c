// Matrix products by cuBLAS.
#define NNC_REAL_F32 // the one kernel here computes only addresses
#include "cuda/kernel.cuh"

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

// Points to 0 or 1 in the compute type.
static const void *factor(const nnc_cuda_gemm &g, bool is_one) {
    static const float FLOATS[] = {0, 1};
    static const double DOUBLES[] = {0, 1};
    return g.compute == NNC_CUBLAS_COMPUTE_64F ? (const void *)&DOUBLES[is_one] : &FLOATS[is_one];
}

static blas_status multiply(blas_handle handle, const nnc_cuda_gemm &g, char *const *operands) {
    const void *alpha = factor(g, true), *beta = factor(g, g.accumulates);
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

template <class Call> static int with_handle(const nnc_cublas *cublas, Call call) {
    nnc_cuda_queue &queue = current_queue();
    std::lock_guard<std::mutex> turn(queue.blas_turn);
    blas_status status = prepare_handle(queue, cublas);
    if (!status) status = call(queue.blas);
    if (!status) return NNC_OK;
    return fail(status == NNC_CUBLAS_STATUS_ALLOC_FAILED ? NNC_NO_MEMORY : NNC_DEVICE_FAILED,
                "cuBLAS reports %s", cublas->cublasGetStatusName(status));
}

EXPORTED int nnc_gemm(const nnc_cuda_gemm *gemm, char *const *operands) {
    return with_handle(gemm->cublas,
                       [&](blas_handle handle) { return multiply(handle, *gemm, operands); });
}

enum { C, A, B, ADDRESSES };

struct address_table {
    nnc_loop_nest batches;
    int64_t starts[ADDRESSES];
};

KERNEL address_kernel(JOB(address_table) job) {
    const address_table &table = job.arguments;
    EACH_THREAD (item, table.batches.count) {
        int64_t addresses[] = {table.starts[C], table.starts[A], table.starts[B]};
        locate(table.batches, item, addresses);
        UNROLLED
            for (int i = 0; i < ADDRESSES; i++)
                ((int64_t *)job.operands[ADDRESSES])[i * table.batches.count + item] = addresses[i];
    }
}

static int multiply_one_by_one(const nnc_cuda_batched_gemm &batched, char *const *operands) {
    nnc_cuda_gemm single = batched.gemm;
    single.batch = 1;
    int status = NNC_OK;
    for (int64_t item = 0; item < batched.batches.count && !status; item++) {
        char *moved[] = {operands[C], operands[A], operands[B]};
        for (int64_t a = 0, rest = item; a < batched.batches.rank; a++) {
            const nnc_axis &axis = batched.batches.axes[a];
            for (int i = 0; i < ADDRESSES; i++) moved[i] += rest % axis.size * axis.strides[i];
            rest /= axis.size;
        }
        status = nnc_gemm(&single, moved);
    }
    return status;
}

EXPORTED int nnc_batched_gemm(const nnc_cuda_batched_gemm *batched, char *const *operands) {
    const nnc_cuda_gemm &g = batched->gemm;
    address_table table = {batched->batches,
                           {(int64_t)operands[C], (int64_t)operands[A], (int64_t)operands[B]}};
    // cuBLAS cannot see the addresses in a table, so it takes them to be aligned.
    if ((table.starts[C] | table.starts[A] | table.starts[B]) % 16)
        return multiply_one_by_one(*batched, operands);
    if (int status = launch(address_kernel, ceil_div(g.batch, BLOCK), table, operands))
        return status;
    void **addresses = (void **)operands[ADDRESSES];
    return with_handle(g.cublas, [&](blas_handle handle) {
        return g.cublas->cublasGemmBatchedEx_64(
            handle, g.a.operation, g.b.operation, g.m, g.n, g.k, factor(g, true),
            addresses + A * g.batch, g.a.type, g.a.leading, addresses + B * g.batch, g.b.type,
            g.b.leading, factor(g, g.accumulates), addresses + C * g.batch, g.c.type, g.c.leading,
            g.batch, g.compute, NNC_CUBLAS_GEMM_DEFAULT);
    });
}

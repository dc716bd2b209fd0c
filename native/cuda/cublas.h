// The part of cuBLAS that we call. Python finds the library, and fills in each field by its name.
#pragma once
#include <stdint.h>

// A test defines these as NVIDIA's own types, and has the compiler compare the prototypes.
#ifndef NNC_CUBLAS_TYPES
typedef int blas_status, blas_math, blas_operation, blas_data, blas_compute, blas_algorithm;
#endif
typedef struct cublasContext *blas_handle;
typedef struct CUstream_st *blas_stream;

enum {
    NNC_CUBLAS_STATUS_ALLOC_FAILED = 3,
    NNC_CUBLAS_OP_N = 0,
    NNC_CUBLAS_OP_T = 1,
    NNC_CUBLAS_GEMM_DEFAULT = -1,
    NNC_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16,
    NNC_CUBLAS_COMPUTE_32F = 68,
    NNC_CUBLAS_COMPUTE_64F = 70,
    NNC_CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
    NNC_CUDA_R_32F = 0,
    NNC_CUDA_R_64F = 1,
    NNC_CUDA_R_16F = 2,
    NNC_CUDA_R_16BF = 14,
};

typedef struct {
    blas_status (*cublasCreate_v2)(blas_handle *);
    blas_status (*cublasDestroy_v2)(blas_handle);
    blas_status (*cublasSetStream_v2)(blas_handle, blas_stream);
    blas_status (*cublasSetMathMode)(blas_handle, blas_math);
    const char *(*cublasGetStatusName)(blas_status);
    blas_status (*cublasGemmEx_64)(blas_handle, blas_operation, blas_operation, int64_t m,
                                   int64_t n, int64_t k, const void *alpha, const void *a,
                                   blas_data, int64_t lda, const void *b, blas_data, int64_t ldb,
                                   const void *beta, void *c, blas_data, int64_t ldc, blas_compute,
                                   blas_algorithm);
    blas_status (*cublasGemmStridedBatchedEx_64)(
        blas_handle, blas_operation, blas_operation, int64_t m, int64_t n, int64_t k,
        const void *alpha, const void *a, blas_data, int64_t lda, long long a_stride, const void *b,
        blas_data, int64_t ldb, long long b_stride, const void *beta, void *c, blas_data,
        int64_t ldc, long long c_stride, int64_t count, blas_compute, blas_algorithm);
    blas_status (*cublasGemmBatchedEx_64)(blas_handle, blas_operation, blas_operation, int64_t m,
                                          int64_t n, int64_t k, const void *alpha,
                                          const void *const *a, blas_data, int64_t lda,
                                          const void *const *b, blas_data, int64_t ldb,
                                          const void *beta, void *const *c, blas_data, int64_t ldc,
                                          int64_t count, blas_compute, blas_algorithm);
} nnc_cublas;

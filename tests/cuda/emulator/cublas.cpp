// A strict stand-in for cuBLAS, written from its manual: column-major, with every rule enforced.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cuda/cublas.h"
#include "cuda_runtime.h"

#define INLINE static inline
#define NNC_REAL_F64
#include "shared/real.h"
// This needs the `real` of the line above.
#include "shared/elements.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

using emulator::die;

struct cublasContext {
    int device;
    cudaStream_t stream;
    blas_math math;
};

namespace {

constexpr blas_status SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15;

struct matrix {
    const void *data;
    blas_data type;
    blas_operation operation;
    int64_t rows, columns; // after the operation
    int64_t leading, batch_stride;
    bool is_table; // `data` then has the address of each matrix of the batch

    int64_t stored_rows() const { return operation ? columns : rows; }
    int64_t stored_columns() const { return operation ? rows : columns; }
    nnc_dtype dtype() const {
        return type == 0   ? NNC_FLOAT32
               : type == 1 ? NNC_FLOAT64
               : type == 2 ? NNC_FLOAT16
                           : NNC_BFLOAT16;
    }
    int64_t size() const { return size_of_dtype(dtype()); }

    char *resolved(int64_t batch) const {
        const char *start = (const char *)data + batch * batch_stride * size();
        if (is_table)
            start = *(char **)emulator::resolve((char **)data + batch, sizeof(char *), "cuBLAS");
        if ((uintptr_t)start % (is_table ? 16 : size()))
            die("cuBLAS was given a misaligned matrix");
        int64_t span = (stored_columns() - 1) * leading + stored_rows();
        return emulator::resolve(start, span * size(), "cuBLAS");
    }

    int64_t offset(int64_t row, int64_t column) const {
        return (operation ? column + row * leading : row + column * leading) * size();
    }

    // With the depth innermost.
    template <class Sum> std::vector<Sum> lines(int64_t batch, bool by_rows, bool tf32) const {
        std::vector<Sum> values(rows * columns);
        const char *first = resolved(batch);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++) {
                double value = read_element(first + offset(row, column), dtype());
                if (tf32) value = float_of_bits(bits_of_float((float)value) & ~0x1fffu);
                values[by_rows ? row * columns + column : column * rows + row] = (Sum)value;
            }
        return values;
    }
};

// cuBLAS adds in its compute type, in an unspecified order. A single running sum is the least
// accurate order, so a backend that is accurate here does not depend on NVIDIA's choice.
template <class Sum>
void multiply(matrix a, matrix b, matrix c, int64_t batches, Sum alpha, Sum beta, bool tf32) {
    std::vector<char *> written;
    for (int64_t batch = 0; batch < batches; batch++) {
        std::vector<Sum> left = a.lines<Sum>(batch, true, tf32),
                         right = b.lines<Sum>(batch, false, tf32);
        char *first = c.resolved(batch);
        for (int64_t column = 0; column < c.columns; column++)
            for (int64_t row = 0; row < c.rows; row++) {
                const Sum *x = &left[row * a.columns], *y = &right[column * a.columns];
                Sum sum = 0;
                for (int64_t k = 0; k < a.columns; k++) sum += x[k] * y[k];
                char *place = first + c.offset(row, column);
                write_element(place, c.dtype(),
                              alpha * sum +
                                  (beta ? beta * (Sum)read_element(place, c.dtype()) : 0));
                if (batches > 1) written.push_back(place);
            }
    }
    std::sort(written.begin(), written.end());
    if (std::adjacent_find(written.begin(), written.end()) != written.end())
        die("the outputs of a batch overlap");
}

bool is_supported(blas_data a, blas_data b, blas_data c, blas_compute compute) {
    if (a != b) return false;
    if (compute == 70) return a == 1 && c == 1;
    if (compute == 77) return a == 0 && c == 0;
    return compute == 68 && (a == 0 || a == 2 || a == 14) && (c == a || c == 0);
}

} // namespace

EXPORTED blas_status cublasCreate_v2(blas_handle *handle) {
    *handle = new cublasContext{0, cudaStreamLegacy, 0};
    return cudaGetDevice(&(*handle)->device);
}

EXPORTED blas_status cublasDestroy_v2(blas_handle handle) {
    return delete handle, cudaDeviceSynchronize();
}

EXPORTED blas_status cublasSetStream_v2(blas_handle handle, blas_stream stream) {
    return handle->stream = stream, SUCCESS;
}

EXPORTED blas_status cublasSetMathMode(blas_handle handle, blas_math math) {
    return handle->math = math, SUCCESS;
}

EXPORTED const char *cublasGetStatusName(blas_status status) {
    return status == INVALID_VALUE ? "CUBLAS_STATUS_INVALID_VALUE" : "CUBLAS_STATUS_NOT_SUPPORTED";
}

static blas_status submit(blas_handle handle, matrix left, matrix right, matrix result,
                          int64_t count, const void *alpha, const void *beta, blas_compute compute,
                          blas_algorithm algorithm) {
    int device;
    cudaGetDevice(&device);
    if (device != handle->device) die("a cuBLAS handle was used on another device than its own");
    if (result.rows < 1 || result.columns < 1 || left.columns < 1 || count < 1)
        die("empty products must be settled before cuBLAS");
    for (const matrix &each : {left, right, result})
        if (each.operation & ~1 || each.leading < each.stored_rows()) return INVALID_VALUE;
    if (!is_supported(left.type, right.type, result.type, compute) || algorithm != -1)
        return NOT_SUPPORTED;
    if (result.size() == 2 && !(handle->math & 16)) die("partial sums might be rounded to 16 bits");

    auto scalar = [=](const void *host) {
        return compute == 70 ? *(const double *)host : *(const float *)host;
    };
    emulator::count_launch();
    emulator::enqueue(handle->stream, [=, alpha = scalar(alpha), beta = scalar(beta)] {
        if (compute == 70)
            multiply<double>(left, right, result, count, alpha, beta, false);
        else
            multiply<float>(left, right, result, count, (float)alpha, (float)beta, compute == 77);
    });
    return SUCCESS;
}

EXPORTED blas_status cublasGemmStridedBatchedEx_64(
    blas_handle handle, blas_operation a_operation, blas_operation b_operation, int64_t m,
    int64_t n, int64_t k, const void *alpha, const void *a, blas_data a_type, int64_t lda,
    long long a_stride, const void *b, blas_data b_type, int64_t ldb, long long b_stride,
    const void *beta, void *c, blas_data c_type, int64_t ldc, long long c_stride, int64_t count,
    blas_compute compute, blas_algorithm algorithm) {
    if (count > 1 && (a_stride <= 0 || b_stride <= 0 || c_stride <= 0))
        die("the stride of a batch must be positive");
    return submit(handle, {a, a_type, a_operation, m, k, lda, a_stride, false},
                  {b, b_type, b_operation, k, n, ldb, b_stride, false},
                  {c, c_type, 0, m, n, ldc, c_stride, false}, count, alpha, beta, compute,
                  algorithm);
}

EXPORTED blas_status cublasGemmBatchedEx_64(
    blas_handle handle, blas_operation a_operation, blas_operation b_operation, int64_t m,
    int64_t n, int64_t k, const void *alpha, const void *const *a, blas_data a_type, int64_t lda,
    const void *const *b, blas_data b_type, int64_t ldb, const void *beta, void *const *c,
    blas_data c_type, int64_t ldc, int64_t count, blas_compute compute, blas_algorithm algorithm) {
    return submit(handle, {a, a_type, a_operation, m, k, lda, 0, true},
                  {b, b_type, b_operation, k, n, ldb, 0, true}, {c, c_type, 0, m, n, ldc, 0, true},
                  count, alpha, beta, compute, algorithm);
}

EXPORTED blas_status cublasGemmEx_64(blas_handle handle, blas_operation a_operation,
                                     blas_operation b_operation, int64_t m, int64_t n, int64_t k,
                                     const void *alpha, const void *a, blas_data a_type,
                                     int64_t lda, const void *b, blas_data b_type, int64_t ldb,
                                     const void *beta, void *c, blas_data c_type, int64_t ldc,
                                     blas_compute compute, blas_algorithm algorithm) {
    return cublasGemmStridedBatchedEx_64(handle, a_operation, b_operation, m, n, k, alpha, a,
                                         a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0,
                                         1, compute, algorithm);
}

// Adds rows of dy to the rows of dx that indices name, without atomics. Sorting the indices gives
// each element of dx to one thread, which sums it in double and in a fixed order.
#include "cuda/kernel.cuh"

namespace VARIANT(scattering) {

enum { DX, DY, INDICES, WEIGHTS, HITS, CHUNK_SUMS };
constexpr int CHUNK = NNC_CUDA_CHUNK;

struct hit {
    int64_t row, index;
};

// The scratch holds two arrays of hits, and each pass of the sort moves them to the other.
struct pass {
    nnc_cuda_scatter scatter;
    int64_t sorted_run;
    int side;
};

INLINE hit *hits_of(const job<pass> &job, int side) {
    return (hit *)job.operands[HITS] + side * job.arguments.scatter.index_count;
}

static __shared__ int64_t block_rows[BLOCK];

// Sorts runs of one block: a hit's place is the number of hits that come before it.
KERNEL rank_kernel(JOB(pass) job) {
    const nnc_cuda_scatter &scatter = job.arguments.scatter;
    int thread = (int)threadIdx.x;
    EACH_BLOCK (block, ceil_div(scatter.index_count, BLOCK)) {
        int64_t first = block * BLOCK;
        int count = (int)min64(BLOCK, scatter.index_count - first);
        int64_t row = thread < count ? ((const int64_t *)job.operands[INDICES])[first + thread] : 0;
        block_rows[thread] = row = row < 0 ? row + scatter.row_count : row;
        __syncthreads(); // all have written
        if (thread < count) {
            int before = 0;
            for (int other = 0; other < count; other++)
                before += block_rows[other] < row || (block_rows[other] == row && other < thread);
            hits_of(job, 0)[first + before] = {row, first + thread};
        }
        __syncthreads(); // all have read
    }
}

// Merges pairs of runs: a hit finds by bisection how many of the other run's come before it.
KERNEL merge_kernel(JOB(pass) job) {
    int64_t count = job.arguments.scatter.index_count, length = job.arguments.sorted_run;
    const hit *from = hits_of(job, job.arguments.side);
    EACH_THREAD (item, count) {
        hit own = from[item];
        int64_t run = item & -length, other = run ^ length;
        int64_t low = 0, high = other < count ? min64(length, count - other) : 0;
        while (low < high) {
            int64_t middle = (low + high) / 2, row = from[other + middle].row;
            if (row < own.row || (row == own.row && other < run))
                low = middle + 1;
            else
                high = middle;
        }
        hits_of(job, 1 - job.arguments.side)[min64(run, other) + item - run + low] = own;
    }
}

INLINE double term_of(const job<pass> &job, hit at, int64_t offset) {
    const nnc_cuda_scatter &scatter = job.arguments.scatter;
    int64_t source = at.index < scatter.source_count ? at.index : at.index % scatter.source_count;
    double value =
        read_element(job.operands[DY] + offset + source * scatter.row_strides[DY], scatter.dtype);
    return job.operands[WEIGHTS] ? value * ((const double *)job.operands[WEIGHTS])[at.index]
                                 : value;
}

// Sums each chunk that hits only one row in advance, so that a frequent row does not keep one
// thread busy for long.
KERNEL chunk_kernel(JOB(pass) job) {
    const nnc_cuda_scatter &scatter = job.arguments.scatter;
    EACH_THREAD (item, scatter.index_count / CHUNK * scatter.columns.count) {
        int64_t chunk = item, column = next_digit(chunk, scatter.columns.count), offsets[2] = {};
        const hit *hits = hits_of(job, job.arguments.side) + chunk * CHUNK;
        if (hits[0].row != hits[CHUNK - 1].row) continue;
        locate(scatter.columns, column, offsets);
        double total = 0;
        for (int i = 0; i < CHUNK; i++) total += term_of(job, hits[i], offsets[DY]);
        ((double *)job.operands[CHUNK_SUMS])[item] = total;
    }
}

KERNEL sum_kernel(JOB(pass) job) {
    const nnc_cuda_scatter &scatter = job.arguments.scatter;
    const hit *hits = hits_of(job, job.arguments.side);
    int64_t count = scatter.index_count;
    EACH_THREAD (item, count * scatter.columns.count) {
        int64_t i = item, column = next_digit(i, scatter.columns.count), row = hits[i].row,
                offsets[2] = {};
        if (i > 0 && hits[i - 1].row == row) continue; // a row belongs to its first hit
        locate(scatter.columns, column, offsets);
        double total = 0;
        while (i < count && hits[i].row == row) {
            if (i % CHUNK == 0 && i + CHUNK <= count && hits[i + CHUNK - 1].row == row) {
                total += ((const double *)
                              job.operands[CHUNK_SUMS])[i / CHUNK * scatter.columns.count + column];
                i += CHUNK;
            } else {
                total += term_of(job, hits[i++], offsets[DY]);
            }
        }
        write_element(job.operands[DX] + offsets[DX] + row * scatter.row_strides[DX], scatter.dtype,
                      total);
    }
}

// Leaves the rows that no index names as they are.
EXPORTED int VARIANT(scatter)(const nnc_cuda_scatter *scatter, char *const *operands) {
    int64_t count = scatter->index_count, columns = scatter->columns.count;
    pass state = {*scatter, BLOCK, 0};
    int status = launch(rank_kernel, ceil_div(count, BLOCK), state, operands);
    for (; !status && state.sorted_run < count; state.sorted_run *= 2, state.side ^= 1)
        status = launch(merge_kernel, ceil_div(count, BLOCK), state, operands);
    if (!status)
        status = launch(chunk_kernel, ceil_div(count / CHUNK * columns, BLOCK), state, operands);
    return status ? status : launch(sum_kernel, ceil_div(count * columns, BLOCK), state, operands);
}

} // namespace

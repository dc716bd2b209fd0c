// Checks indices, and gathers rows of any dtype by them.
#include "cuda/kernel.cuh"

namespace VARIANT(gathering) {

enum { Y, X, INDICES, OPERANDS };

// The host waits for the answer here, so that no later step can write after a bad index.
EXPORTED int VARIANT(require_range)(const nnc_range_check *check, char *const *operands) {
    const nnc_index_range *range = &check->range;
    cudaStream_t stream = current_queue().stream;
    double found[2];
    cudaError_t error = cudaSuccess;
    for (int i = 0; i < 2 && !error; i++)
        error =
            cudaMemcpyAsync(&found[i], operands[i], sizeof(double), cudaMemcpyDeviceToHost, stream);
    if (int status = status_of(error ? error : cudaStreamSynchronize(stream))) return status;
    if (found[0] >= range->low && found[1] < range->high) return NNC_OK;
    double bad = found[found[0] >= range->low];
    if (*check->rule)
        return fail(NNC_BAD_INDEX, NNC_BROKEN_RULE_FORMAT, check->name, check->rule, bad);
    return fail(NNC_BAD_INDEX, NNC_BAD_INDEX_FORMAT, check->name, range->low, range->high, bad);
}

template <class Word>
KERNEL gather_kernel(JOB(nnc_cuda_gather) job) {
    const nnc_cuda_gather &gather = job.arguments;
    int64_t words = gather.run_bytes / (int64_t)sizeof(Word);
    EACH_THREAD (item, words * gather.runs.count) {
        int64_t run = item, word = next_digit(run, words), offsets[OPERANDS] = {};
        locate(gather.runs, run, offsets);
        int64_t row = *(const int64_t *)(job.operands[INDICES] + offsets[INDICES]);
        if (row < 0) row += gather.row_count;
        ((Word *)(job.operands[Y] + offsets[Y]))[word] =
            ((const Word *)(job.operands[X] + offsets[X] + row * gather.row_stride))[word];
    }
}

template <class Word>
static int launch_gather(const nnc_cuda_gather &gather, char *const *operands) {
    int64_t words = gather.run_bytes / (int64_t)sizeof(Word) * gather.runs.count;
    return launch(gather_kernel<Word>, ceil_div(words, BLOCK), gather, operands);
}

// Copies in the widest words that every run is aligned to.
EXPORTED int VARIANT(gather)(const nnc_cuda_gather *gather, char *const *operands) {
    uint64_t places = (uintptr_t)operands[Y] | (uintptr_t)operands[X] |
                      (uint64_t)(gather->run_bytes | gather->row_stride);
    for (int a = 0; a < gather->runs.rank; a++)
        places |= (uint64_t)(gather->runs.axes[a].strides[Y] | gather->runs.axes[a].strides[X]);
    if (places % 16 == 0) return launch_gather<uint4>(*gather, operands);
    if (places % 8 == 0) return launch_gather<uint64_t>(*gather, operands);
    if (places % 4 == 0) return launch_gather<uint32_t>(*gather, operands);
    if (places % 2 == 0) return launch_gather<uint16_t>(*gather, operands);
    return launch_gather<uint8_t>(*gather, operands);
}

} // namespace

// Gathers rows of any dtype.
#include "cuda/kernel.cuh"

namespace VARIANT(gathering) {

enum { Y, X, INDICES, OPERANDS };

template <class Word>
KERNEL gather_kernel(JOB(nnc_cuda_gather) job) {
    const nnc_cuda_gather &gather = job.arguments;
    int64_t words = gather.run_bytes / (int64_t)sizeof(Word);
    EACH_THREAD (item, words * gather.runs.count) {
        int64_t run = item, word = next_digit(run, words), offsets[OPERANDS] = {};
        locate(gather.runs, run, offsets);
        int64_t row = *(const int64_t *)(job.operands[INDICES] + offsets[INDICES]);
        if (row < 0) row += gather.row_count;
        // The check of a lookup may still be on its way, so a bad index must do no harm.
        bool exists = !gather.row_count || (uint64_t)row < (uint64_t)gather.row_count;
        ((Word *)(job.operands[Y] + offsets[Y]))[word] =
            exists ? ((const Word *)(job.operands[X] + offsets[X] + row * gather.row_stride))[word]
                   : Word();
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

// Copies through shared memory, so that both the reads and the writes are coalesced.
#include "cuda/kernel.cuh"

namespace VARIANT(transposing) {

constexpr int TILE = NNC_CUDA_TILE, LINES = BLOCK / TILE, TURNS = TILE / LINES;

// The spare column puts the elements of a column in different banks.
static __shared__ real tile[TILE][TILE + 1];

KERNEL transpose_kernel(JOB(nnc_cuda_transpose) job) {
    const nnc_cuda_transpose &copy = job.arguments;
    int lane = (int)threadIdx.x % TILE, line = (int)threadIdx.x / TILE;
    EACH_BLOCK (block, copy.tiles.count) {
        int64_t offsets[2] = {}, position = block;
        locate(copy.tiles, block, offsets);
        int columns = (int)min64(TILE, copy.columns.size -
                                           TILE * next_digit(position, copy.tiles.axes[0].size));
        int rows =
            (int)min64(TILE, copy.rows.size - TILE * next_digit(position, copy.tiles.axes[1].size));

        real values[TURNS];
        const char *from = job.operands[1] + offsets[1] + lane * copy.rows.strides[1] +
                           line * copy.columns.strides[1];
        int count = lane < rows ? (columns - line + LINES - 1) / LINES : 0;
        read_several(values, from, LINES * copy.columns.strides[1], count, copy.dtypes[1]);
        UNROLLED
            for (int turn = 0; turn < TURNS; turn++) tile[lane][line + turn * LINES] = values[turn];
        __syncthreads(); // the tile is whole

        char *to = job.operands[0] + offsets[0] + lane * copy.columns.strides[0];
        for (int row = line; row < rows && lane < columns; row += LINES)
            write_element(to + row * copy.rows.strides[0], copy.dtypes[0], tile[row][lane]);
        __syncthreads(); // and may be replaced
    }
}

EXPORTED int VARIANT(transpose)(const nnc_cuda_transpose *copy, char *const *operands) {
    return launch(transpose_kernel, copy->tiles.count, *copy, operands);
}

} // namespace

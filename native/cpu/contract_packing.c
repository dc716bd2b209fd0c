// Packs a block of B into a task's workspace, for the GEMM driver in contract.c. On the way, 16-bit
// floats are widened and quantised codes are decoded. A transposed A is packed here too.
#include "cpu/contract_block.h"
#include "cpu/tile.h"

// 16-bit floats come in rows of adjacent elements.
static void pack_rows(plain_tile to, strided_tile from, int64_t rows, int64_t columns) {
    if (!is_half(from.dtype)) return load_tile(to, &from, rows, columns);
    WITH_STORED_DTYPE(from.dtype, widen_rows, to, (plain_tile){from.data, from.row_stride}, rows,
                      columns);
}

static void widen_prepacked(const partition *work, const block *block, workspace *memory) {
    for (int64_t panel = block->panels.first; panel < end_of(block->panels); panel++) {
        int64_t elements = block->depth.count * prepacked_row_bytes(work, panel) / HALF_BYTES;
        strided_tile from = {(char *)prepacked_panel(work, block, panel), 0, HALF_BYTES,
                             work->contract->b_dtype};
        pack_rows((plain_tile){packed_panel(work, block, panel, memory), 0}, from, 1, elements);
    }
}

static void decode_block(const partition *work, const block *block, workspace *memory) {
    for (int64_t panel = block->panels.first; panel < end_of(block->panels); panel++) {
        code_panel codes = codes_of(work, block, panel);
        plain_tile to = {packed_panel(work, block, panel, memory), codes.row_bytes};
        decode_panel(to, &codes, block->depth);
    }
}

void pack_block(const partition *work, const block *block, workspace *memory) {
    const nnc_contract *contract = work->contract;
    int64_t last = end_of(block->panels) - 1, last_columns = columns_of(work, last);
    if (!packs_panel(work, last) || is_packed_by_first_tile(work, last)) return;
    if (HAS_CODES(contract)) return decode_block(work, block, memory);
    if (contract->b_source == NNC_B_PACKED) return widen_prepacked(work, block, memory);
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (last_columns % LANES)
        memset(packed_panel(work, block, last, memory), 0,
               block->steps * packed_row_bytes(last_columns));

    int64_t first = block->panels.first;
    if (!packs_panel(work, first) || is_packed_by_first_tile(work, first)) first = last;
    int64_t step = contract->depth.axes[0].strides[B], across = contract->columns.strides[B];
    // Where B's rows are dense, a few at a time are read across all the panels.
    int64_t band = across == stored_bytes(contract->b_dtype) ? 8 : block->depth.count, done = 0;
    for (const depth_run *run = memory->runs; run < memory->runs + block->run_count; run++) {
        for (int64_t k = 0; k < run->length; k += band) {
            for (int64_t panel = first; panel <= last; panel++) {
                int64_t columns = columns_of(work, panel), row_bytes = packed_row_bytes(columns);
                const char *from =
                    block->b + run->b_offset + k * step + panel * PANEL_COLUMNS * across;
                pack_rows(
                    (plain_tile){packed_panel(work, block, panel, memory) + (done + k) * row_bytes,
                                 row_bytes},
                    (strided_tile){(char *)from, step, across, contract->b_dtype},
                    min64(band, run->length - k), columns);
            }
        }
        done += run->length;
    }
}

void pack_a(const partition *work, const block *block, workspace *memory) {
    const nnc_contract *contract = work->contract;
    int64_t stride = (contract->block_depth + NNC_A_PADDING) * REAL_BYTES, done = 0;
    for (depth_run *run = memory->runs; run < memory->runs + block->run_count; run++) {
        strided_tile from = {(char *)block->a + run->a_offset, REAL_BYTES,
                             contract->depth.axes[0].strides[A], REAL_DTYPE};
        run->a_offset = done * REAL_BYTES, done += run->length;
        load_tile((plain_tile){memory->packed_a + run->a_offset, stride}, &from, block->row_count,
                  run->length);
    }
    for (int64_t r = 0; r < block->row_count + TILE_ROWS; r++)
        memory->rows[r].a = memory->packed_a + min64(r, block->row_count - 1) * stride;
}

// Lossy compression (LSSC) of float16. A tile of 4 by 4 cells is stored as its minimum, its maximum
// and 2 bits for each cell.

enum { LSSC_SIDE = 4, LSSC_CELLS = 16, LSSC_BYTES = 8 };

typedef struct {
    uint16_t *corner;
    int64_t width, rows_left, columns_left;
} lssc_tile;

INLINE lssc_tile lssc_tile_at(const nnc_tiled_planes *planes, char *values, int64_t item) {
    int64_t down = ceil_div(planes->height, LSSC_SIDE), across = ceil_div(planes->width, LSSC_SIDE);
    int64_t row = item / across % down * LSSC_SIDE, column = item % across * LSSC_SIDE;
    int64_t corner = (item / across / down * planes->height + row) * planes->width + column;
    lssc_tile tile = {(uint16_t *)values + corner, planes->width, planes->height - row,
                      planes->width - column};
    return tile;
}

// Null past the edge of the plane.
INLINE uint16_t *lssc_cell(lssc_tile tile, int cell) {
    int row = cell / LSSC_SIDE, column = cell % LSSC_SIDE;
    bool inside = row < tile.rows_left && column < tile.columns_left;
    return inside ? tile.corner + row * tile.width + column : NULL;
}

ITEM_KERNEL(compress_tile, nnc_tiled_planes) {
    lssc_tile tile = lssc_tile_at(arguments, operands[0], item);
    real values[LSSC_CELLS], low = float_of_half(*tile.corner), high = low;
    for (int i = 0; i < LSSC_CELLS; i++) {
        const uint16_t *cell = lssc_cell(tile, i);
        values[i] = float_of_half(cell ? *cell : *tile.corner);
        low = values[i] < low || isnan(values[i]) ? values[i] : low;
        high = values[i] > high || isnan(values[i]) ? values[i] : high;
    }
    uint64_t word = half_of_float((float)low) | (uint64_t)half_of_float((float)high) << 16;
    real range = high - low > (real)1e-6 ? high - low : (real)1e-6;
    for (int i = 0; i < LSSC_CELLS; i++) {
        real level = 3 * (values[i] - low) / range + (real)0.5;
        word |= (uint64_t)((level >= 1) + (level >= 2) + (level >= 3)) << (32 + 2 * i);
    }
    uint8_t *bytes = (uint8_t *)operands[1] + item * LSSC_BYTES;
    for (int i = 0; i < LSSC_BYTES; i++) bytes[i] = (uint8_t)(word >> 8 * i);
}

ITEM_KERNEL(expand_tile, nnc_tiled_planes) {
    lssc_tile tile = lssc_tile_at(arguments, operands[0], item);
    const uint8_t *bytes = (uint8_t *)operands[1] + item * LSSC_BYTES;
    uint64_t word = 0;
    for (int i = 0; i < LSSC_BYTES; i++) word |= (uint64_t)bytes[i] << 8 * i;
    real low = float_of_half((uint16_t)word), high = float_of_half((uint16_t)(word >> 16));
    uint16_t levels[4];
    for (int code = 0; code < 4; code++)
        levels[code] = half_of_float(narrowed(low + (real)code * (high - low) / 3));
    for (int i = 0; i < LSSC_CELLS; i++) {
        uint16_t *cell = lssc_cell(tile, i);
        if (cell) *cell = levels[word >> (32 + 2 * i) & 3];
    }
}

// What the depthwise convolution in depthwise.c shares with its expansion.
#pragma once
#include "cpu/activation.h"
#include "cpu/depthwise_rows.h"
#include "cpu/ranges.h"

enum { Y, X, W, BIAS, Y_SCALE, Y_ZERO, X_SCALE, X_ZERO, W_SCALE, W_ZERO };
enum { EXPANSION_W = W_ZERO + 1, EXPANSION_BIAS };

#define EACH_VECTOR UNROLLED for (int v = 0; v < CELL_VECTORS; v++)

typedef struct {
    const nnc_depthwise *plan;
    char *const *operands;
    int64_t group_channels, groups, blocks_down, blocks_across;
} job;

// The part of one axis that a task covers. `inputs` may reach outside the image.
typedef struct {
    range outputs, inputs;
} axis_block;

typedef struct {
    int64_t number, image; // the number counts the blocks of all images
    range channels;
    axis_block down, across;
} block;

// Returns a tile with a row for each pixel from the given one on, and a column for each channel.
static strided_tile image_tile(const job *work, const block *at, int operand, int64_t row,
                               int64_t column) {
    const nnc_depthwise *plan = work->plan;
    int64_t down = operand == X ? plan->height.x_stride : plan->height.y_stride;
    int64_t across = operand == X ? plan->width.x_stride : plan->width.y_stride;
    int64_t channel = plan->channels.strides[operand];
    return (strided_tile){work->operands[operand] + at->image * plan->images.strides[operand] +
                              at->channels.first * channel + row * down + column * across,
                          across, channel, operand == X ? plan->x_dtype : plan->y_dtype};
}

INLINE plain_tile as_tile(cell *cells) { return (plain_tile){(char *)cells, sizeof(cell)}; }

INLINE void clear(cell *cells, int64_t count) {
    for (int64_t i = 0; i < count; i++) EACH_VECTOR cells[i][v] = splat(0);
}

// The distance between the staged inputs of two cells of channels. It is odd, so that they fall
// into different sets of the cache.
INLINE int64_t staged_cells(const block *at) {
    return at->down.inputs.count * at->across.inputs.count | 1;
}

#define stage_expansion VARIANT(stage_expansion)

// Stages a block's inputs for all its channels, by computing them.
void stage_expansion(const job *work, const block *at, cell *to);

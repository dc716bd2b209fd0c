// The indices of a max pool's maxima.
#include "shared/windows.h"

// An item is an output. This takes the item's index along one axis off `item`, advances `to` by it,
// and returns the window there.
INLINE window_span next_window(const nnc_pool_axis *axis, int64_t *item, char **to) {
    int64_t output = *item % axis->outputs;
    *item /= axis->outputs, *to += output * axis->output_stride;
    return window_at(axis, output, false);
}

ITEM_KERNEL(locate_maxima, nnc_pool_positions) {
    const nnc_pool *pool = &arguments->pool;
    int64_t channel = item % pool->channels, rest = item / pool->channels, position = -1;
    char *to = (char *)((int64_t *)operands[0] + channel);
    window_span width = next_window(&pool->width, &rest, &to);
    window_span height = next_window(&pool->height, &rest, &to);
    window_span depth = next_window(&pool->depth, &rest, &to);
    const char *image = operands[1] + rest * pool->batch.input_stride + channel * REAL_BYTES;
    real largest = REAL_LOWEST;
    for (int64_t d = depth.first; d < depth.end; d += pool->depth.dilation) {
        for (int64_t h = height.first; h < height.end; h += pool->height.dilation) {
            const char *line = image + d * pool->depth.input_stride + h * pool->height.input_stride;
            for (int64_t w = width.first; w < width.end; w += pool->width.dilation) {
                real x = *(const real *)(line + w * pool->width.input_stride);
                if (position >= 0 && (x <= largest || is_not_a_number(largest))) continue;
                largest = x, position = (d * pool->height.inputs + h) * pool->width.inputs + w;
            }
        }
    }
    *(int64_t *)(to + rest * pool->batch.output_stride) = position;
}

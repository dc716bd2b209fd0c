// Depthwise convolution, in which each channel has a filter of its own. There is no sum over
// channels to make a GEMM of, and so little arithmetic that a separate pass to pad or transpose the
// image would take a noticeable part of the time.
//
// A task therefore takes NNC_CELL_CHANNELS channels of one block of outputs, and stages the inputs
// that it needs in its workspace: converted to the compute type, channels-last, and padded with
// zeros. Vectors run along the channels, and the inner loop is a list of taps (an offset and a
// vector of weights) without bounds checks. In a transposed convolution, outputs that are
// `input_dilation` apart use the same taps, so each such phase gets a list of its own. The filter
// gradient stages x and dy in the same way and writes one partial sum for each block, which the
// planner adds up.
//
// The usual windows have faster inner loops (depthwise_rows.h). Those of three taps can read a
// channels-last image without staging it, and also serve a convolution in small groups, whose
// products would be too narrow for the GEMM driver. A task can compute its inputs instead of
// reading them (depthwise_expansion.c).
//
// Quantised operands are decoded as they are staged, and encoded as they are stored. The commonest
// quantised case stages nothing (sliding_window.h).
#include "cpu/depthwise_staging.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#ifdef NNC_REAL_F32
#include "cpu/sliding_window.h"
#endif

// Several outputs, or several taps of a gradient, are summed at once to hide the latency of a
// multiply-add.
enum { OUTPUT_UNROLL = CELL_VECTORS == 1 ? 7 : 8 / CELL_VECTORS };
enum { TAP_UNROLL = CELL_VECTORS == 1 ? 9 : CELL_VECTORS == 2 ? 5 : 1 };

#define EACH_UNROLLED_OUTPUT UNROLLED for (int i = 0; i < OUTPUT_UNROLL; i++)
#define EACH_TAP UNROLLED for (int i = 0; i < TAP_UNROLL; i++)

typedef struct {
    int64_t offset; // in bytes, from where an output's window starts
    const vec *weights;
} tap;

typedef struct {
    cell x[NNC_EXPANDED_CHANNELS / NNC_CELL_CHANNELS * (NNC_MAX_STAGED_CELLS + ROW_SLACK)];
    cell y[NNC_MAX_STAGED_CELLS + ROW_SLACK], w[NNC_MAX_DEPTHWISE_TAPS], bias;
    tap taps[NNC_MAX_DEPTHWISE_TAPS];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a block must fit a thread's workspace");

INLINE int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

INLINE int64_t input_position(const nnc_depthwise_axis *axis, int64_t output, int64_t tap) {
    return axis->first + output * axis->stride + tap * axis->dilation;
}

static axis_block axis_block_at(const nnc_depthwise_axis *axis, int64_t index) {
    range outputs = piece_of(axis->outputs, axis->block, index);
    int64_t lowest = axis->dilation < 0 ? axis->taps - 1 : 0, highest = axis->taps - 1 - lowest;
    int64_t first = floor_div(input_position(axis, outputs.first, lowest), axis->input_dilation);
    int64_t last =
        floor_div(input_position(axis, end_of(outputs) - 1, highest), axis->input_dilation);
    return (axis_block){outputs, {first, last + 1 - first}};
}

// Consecutive tasks take neighbouring memory.
static block block_of(const job *work, int64_t task) {
    const nnc_depthwise *plan = work->plan;
    int64_t per_image = work->blocks_down * work->blocks_across;
    int64_t image = task / (per_image * work->groups), rest = task % (per_image * work->groups);
    bool is_planar = plan->channels.strides[X] > plan->width.x_stride;
    int64_t index = is_planar ? rest % per_image : rest / work->groups;
    int64_t group = is_planar ? rest / per_image : rest % work->groups;
    return (block){image * per_image + index, image,
                   piece_of(plan->channels.size, work->group_channels, group),
                   axis_block_at(&plan->height, index / work->blocks_across),
                   axis_block_at(&plan->width, index % work->blocks_across)};
}

// Returns the index of the staged input that a tap of the nth output reads, or -1 if the tap falls
// between two inputs.
INLINE int64_t staged_index(const nnc_depthwise_axis *axis, axis_block part, int64_t nth,
                            int64_t tap) {
    int64_t position = input_position(axis, part.outputs.first + nth, tap) -
                       part.inputs.first * axis->input_dilation;
    return axis->input_dilation == 1         ? position
           : position % axis->input_dilation ? -1
                                             : position / axis->input_dilation;
}

// Lists the taps of the block's output at `row` and `column`, and returns their number. The same
// list serves every later output that is a multiple of `input_dilation` away.
static int64_t list_taps(const nnc_depthwise *plan, const block *at, int64_t row, int64_t column,
                         workspace *memory) {
    int64_t count = 0;
    for (int64_t r = 0; r < plan->height.taps; r++) {
        int64_t down = staged_index(&plan->height, at->down, row, r);
        for (int64_t c = 0; down >= 0 && c < plan->width.taps; c++) {
            int64_t across = staged_index(&plan->width, at->across, column, c);
            if (across >= 0)
                memory->taps[count++] =
                    (tap){(down * at->across.inputs.count + across) * sizeof(cell),
                          memory->w[r * plan->width.taps + c]};
        }
    }
    return count;
}

static void convolve_row(cell *y, int64_t y_step, cell *x, int64_t x_step, int64_t count,
                         const workspace *memory, int64_t tap_count) {
    for (int64_t first = 0; first < count; first += OUTPUT_UNROLL) {
        cell sums[OUTPUT_UNROLL];
        const char *windows[OUTPUT_UNROLL];
        EACH_UNROLLED_OUTPUT {
            windows[i] = (const char *)x[min64(first + i, count - 1) * x_step];
            __asm__("" : "+r"(windows[i])); // otherwise it is recomputed for each tap
            EACH_VECTOR sums[i][v] = memory->bias[v];
        }
        for (const tap *tap = memory->taps; tap < memory->taps + tap_count; tap++) {
            EACH_UNROLLED_OUTPUT {
                const vec *input = (const vec *)(windows[i] + tap->offset);
                EACH_VECTOR sums[i][v] = multiply_add(input[v], tap->weights[v], sums[i][v]);
            }
        }
        EACH_UNROLLED_OUTPUT
            if (first + i < count) {
                EACH_VECTOR y[(first + i) * y_step][v] = sums[i][v];
            }
    }
}

INLINE strided_tile weight_tile(const job *work, int operand, range channels, int64_t first_row) {
    nnc_dtype dtype = operand == W ? work->plan->w_dtype : REAL_DTYPE;
    int64_t size = size_of_dtype(dtype), row_bytes = work->plan->channels.size * size;
    return (strided_tile){work->operands[operand] + first_row * row_bytes + channels.first * size,
                          row_bytes, size, dtype};
}

// Stages one number for each channel, or `absent` for each if the operand is null.
static void load_channels(const job *work, int operand, range channels, cell *to, real absent) {
    EACH_VECTOR (*to)[v] = splat(absent);
    if (work->operands[operand])
        load_cells(to, weight_tile(work, operand, channels, 0), 1, channels);
}

static void stage_weights(const job *work, range channels, workspace *memory) {
    int64_t taps = work->plan->height.taps * work->plan->width.taps;
    load_cells(memory->w, weight_tile(work, W, channels, 0), taps, channels);
    load_channels(work, BIAS, channels, &memory->bias, 0);
    if (!holds_codes(work->plan->w_dtype)) return;
    cell scales, zeros;
    load_channels(work, W_SCALE, channels, &scales, 1);
    load_channels(work, W_ZERO, channels, &zeros, 0);
    for (int64_t i = 0; i < taps; i++) EACH_VECTOR memory->w[i][v] = (memory->w[i][v] - zeros[v]) * scales[v];
}

#ifdef NNC_REAL_F32
INLINE bool is_small_window(const nnc_depthwise_axis *axis) {
    return axis->taps == WINDOW && axis->dilation == 1 && axis->input_dilation == 1;
}

// Computes a block by sliding_window.h, or returns false if that does not suit it.
static bool slid_window(const job *work, const block *at, const workspace *memory) {
    const nnc_depthwise *plan = work->plan;
    if (!holds_codes(plan->x_dtype) || !holds_codes(plan->y_dtype) || plan->activation.kind ||
        !is_small_window(&plan->height) || !is_small_window(&plan->width) ||
        plan->width.stride > 2 || at->channels.count < NNC_CELL_CHANNELS)
        return false;
    coding x = coding_at(work->operands[X_SCALE], work->operands[X_ZERO], plan->x_dtype);
    coding y = coding_at(work->operands[Y_SCALE], work->operands[Y_ZERO], plan->y_dtype);
    float inverse = 1 / y.scale, factor = x.scale * inverse;
    // The window folds the limits into the saturation, and has no step for NaN.
    vec size = {0};
    EACH_VECTOR {
        size += magnitude(memory->bias[v] * inverse);
        for (int i = 0; i < WINDOW * WINDOW; i++) size += magnitude(memory->w[i][v] * factor);
    }
    if (!(inverse > 0) || any_lane(~(size < 0x1p64f))) return false;

    window_row row;
    row.first = input_position(&plan->width, at->across.outputs.first, 0);
    row.width = plan->width.inputs, row.count = at->across.outputs.count;
    row.x_stride = plan->width.x_stride, row.y_stride = plan->width.y_stride;
    row.padding = x.zero, row.zero = y.zero;
    row.low = saturated(splat(plan->clamps ? plan->low * inverse : -INFINITY), y)[0];
    row.high = saturated(splat(plan->clamps ? plan->high * inverse : INFINITY), y)[0];
    const char *image = image_tile(work, at, X, 0, 0).data;
    for (int64_t output = at->down.outputs.first; output < end_of(at->down.outputs); output++) {
        char *outputs = image_tile(work, at, Y, output, at->across.outputs.first).data;
        for (int v = 0; v < CELL_VECTORS; v++) {
            vec total = {0};
            UNROLLED
                for (int r = 0; r < WINDOW; r++) {
                    // A row of padding reads the first row instead, with weights of 0.
                    int64_t input = input_position(&plan->height, output, r);
                    bool is_inside = input >= 0 && input < plan->height.inputs;
                    row.inputs[r] = image + is_inside * input * plan->height.x_stride + v * LANES;
                    UNROLLED
                        for (int c = 0; c < WINDOW; c++)
                            total += row.weights[r][c] =
                                memory->w[r * WINDOW + c][v] * (is_inside ? factor : 0);
                }
            row.start = memory->bias[v] * inverse - total * x.zero;
            row.outputs = outputs + v * LANES;
            slide_window(&row, plan->width.stride, x.dtype);
        }
    }
    return true;
}
#endif

static void convolve_by_taps(const job *work, const block *at, cell *staged, workspace *memory) {
    const nnc_depthwise_axis *height = &work->plan->height, *width = &work->plan->width;
    int64_t rows = at->down.outputs.count, columns = at->across.outputs.count;
    for (int64_t row = 0; row < min64(height->input_dilation, rows); row++)
        for (int64_t column = 0; column < min64(width->input_dilation, columns); column++) {
            int64_t tap_count = list_taps(work->plan, at, row, column, memory);
            int64_t count = ceil_div(columns - column, width->input_dilation);
            cell *x = staged;
            for (int64_t r = row; r < rows; r += height->input_dilation) {
                convolve_row(memory->y + r * columns + column, width->input_dilation, x,
                             width->stride, count, memory, tap_count);
                x += height->stride * at->across.inputs.count;
            }
        }
    move_outputs(work, at, memory->y, true);
}

// Returns the kernel of depthwise_rows.h for a block, or null.
static row_kernel *kernel_for(const job *work, const block *at, row_source source) {
    const nnc_depthwise_axis *height = &work->plan->height;
    if (REAL_DTYPE != NNC_FLOAT32 || height->input_dilation > 1 || height->dilation < 0)
        return NULL;
    return choose_row_kernel(&work->plan->width, at->across.outputs.count, source);
}

// Returns true if a kernel of depthwise_rows.h can load or store the block's cells in the image.
INLINE bool has_whole_cells(const job *work, const block *at, int operand) {
    return at->channels.count == NNC_CELL_CHANNELS &&
           has_adjacent_reals(image_tile(work, at, operand, 0, 0));
}

// Takes a kernel down the rows of a block. `line` is the stride from one row of x to the next.
static void convolve_by_rows(const job *work, const block *at, row_kernel *kernel, window_rows rows,
                             int64_t line, workspace *memory) {
    const nnc_depthwise *plan = work->plan;
    const nnc_depthwise_axis *height = &plan->height;
    bool stores_directly = has_whole_cells(work, at, Y) && plan->activation.kind != NNC_BY_FORMULA;
    rows.bias = &memory->bias, rows.activation = stores_directly ? &plan->activation : NULL;
    rows.count = at->across.outputs.count;
    rows.y_step = stores_directly ? plan->width.y_stride : (int64_t)sizeof(cell);
    rows.tap_rows = height->taps, rows.x_stride = height->dilation * line;
    // The first rows take turns to prefetch the next cell's weights, which follow this one's.
    int64_t share = height->taps * plan->group * CACHE_LINE, taps = plan->width.taps;
    block band = *at;
    range *outputs = &band.down.outputs;
    outputs->count = min64(ceil_div(OUTPUTS_AT_ONCE, rows.count), outputs->count);
    for (; outputs->count > 0; *outputs = range_after(*outputs, end_of(at->down.outputs))) {
        for (int64_t r = outputs->first; r < end_of(*outputs); r++) {
            rows.y = stores_directly ? image_tile(work, at, Y, r, at->across.outputs.first).data
                                     : (char *)(memory->y + (r - outputs->first) * rows.count);
            rows.ahead =
                (uintptr_t)rows.w + (taps + min64(r - at->down.outputs.first, taps - 1)) * share;
            kernel(&rows);
            rows.x += height->stride * line, rows.row += height->stride;
        }
        if (!stores_directly) move_outputs(work, &band, memory->y, true);
    }
}

// Computes and stores one cell of channels of a block, whose inputs and weights are staged.
static void convolve_staged(const job *work, const block *at, cell *staged, const cell *w,
                            workspace *memory) {
    row_kernel *kernel = kernel_for(work, at, work->plan->group ? GROUPED : STAGED);
    if (!kernel) return convolve_by_taps(work, at, staged, memory);
    // Stale cells could be subnormal, which would slow the arithmetic. The next cell of channels
    // may lie there, if there is an expansion.
    int64_t line = at->across.inputs.count;
    if (!work->plan->expansion.depth) clear(staged + at->down.inputs.count * line, ROW_SLACK);
    window_rows rows = {.x = (const char *)staged, .w = w, .group = work->plan->group};
    convolve_by_rows(work, at, kernel, rows, line * sizeof(cell), memory);
}

// Computes a block straight from the image, or returns false if that does not suit it.
static bool convolved_in_place(const job *work, const block *at, workspace *memory) {
    const nnc_depthwise *plan = work->plan;
    row_kernel *kernel = has_whole_cells(work, at, X) ? kernel_for(work, at, IN_PLACE) : NULL;
    if (!kernel) return false;
    int64_t row = at->down.inputs.first, column = at->across.inputs.first;
    window_rows rows = {
        .x = image_tile(work, at, X, row, column).data,
        .w = memory->w,
        .x_step = plan->width.x_stride,
        .row = row,
        .column = column,
        .height = plan->height.inputs,
        .width = plan->width.inputs,
        .dilation = plan->height.dilation,
    };
    convolve_by_rows(work, at, kernel, rows, plan->height.x_stride, memory);
    return true;
}

static void convolve_task(const void *argument, int64_t task) {
    const job *work = argument;
    workspace *memory = nnc_workspace();
    block at = block_of(work, task);
    stage_weights(work, at.channels, memory);
#ifdef NNC_REAL_F32
    if (slid_window(work, &at, memory)) return;
#endif
    if (convolved_in_place(work, &at, memory)) return;
    stage_inputs(work, &at, memory->x);
    convolve_staged(work, &at, memory->x, memory->w, memory);
}

static void convolve_groups_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_depthwise *plan = work->plan;
    workspace *memory = nnc_workspace();
    block at = block_of(work, task);
    int64_t cells = plan->height.taps * plan->group * plan->width.taps;
    const cell *w = (const cell *)work->operands[W] + at.channels.first / NNC_CELL_CHANNELS * cells;
    load_channels(work, BIAS, at.channels, &memory->bias, 0);
    stage_inputs(work, &at, memory->x);
    convolve_staged(work, &at, memory->x, w, memory);
}

#ifdef NNC_REAL_F32
static void expand_and_convolve_task(const void *argument, int64_t task) {
    const job *work = argument;
    workspace *memory = nnc_workspace();
    block at = block_of(work, task);
    stage_expansion(work, &at, memory->x);
    int64_t end = end_of(at.channels);
    at.channels.count = min64(at.channels.count, NNC_CELL_CHANNELS);
    for (cell *x = memory->x; at.channels.count > 0; x += staged_cells(&at)) {
        stage_weights(work, at.channels, memory);
        convolve_staged(work, &at, x, memory->w, memory);
        at.channels = range_after(at.channels, end);
    }
}
#endif

// The filter gradient. Several taps share each load of dy, and each row is summed separately to
// limit the rounding error.
static void filter_gradient_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_depthwise *plan = work->plan;
    workspace *memory = nnc_workspace();
    block at = block_of(work, task);
    stage_inputs(work, &at, memory->x);
    move_outputs(work, &at, memory->y, false);

    int64_t tap_count = list_taps(plan, &at, 0, 0, memory), columns = at.across.outputs.count;
    clear(memory->w, tap_count);
    for (int64_t first = 0; first < tap_count; first += TAP_UNROLL)
        for (int64_t r = 0; r < at.down.outputs.count; r++) {
            cell *dy = memory->y + r * columns, sums[TAP_UNROLL];
            cell *x = memory->x + r * plan->height.stride * at.across.inputs.count;
            const char *inputs[TAP_UNROLL];
            EACH_TAP {
                inputs[i] = (const char *)x + memory->taps[min64(first + i, tap_count - 1)].offset;
                EACH_VECTOR sums[i][v] = splat(0);
            }
            for (int64_t c = 0, k = 0; c < columns; c++, k += plan->width.stride * sizeof(cell)) {
                __asm__("" : "+r"(k)); // otherwise the compiler advances a pointer per tap
                EACH_TAP {
                    const vec *input = (const vec *)(inputs[i] + k);
                    EACH_VECTOR sums[i][v] = multiply_add(input[v], dy[c][v], sums[i][v]);
                }
            }
            EACH_TAP
                if (first + i < tap_count) {
                    EACH_VECTOR memory->w[first + i][v] += sums[i][v];
                }
        }
    strided_tile dw = weight_tile(work, W, at.channels, at.number * tap_count);
    store_tile(&dw, as_tile(memory->w), tap_count, at.channels.count);
}

static int run(const nnc_depthwise *plan, char *const *operands, nnc_task task) {
    int64_t group = plan->expansion.depth ? NNC_EXPANDED_CHANNELS : NNC_CELL_CHANNELS;
    job work = {plan,
                operands,
                group,
                ceil_div(plan->channels.size, group),
                ceil_div(plan->height.outputs, plan->height.block),
                ceil_div(plan->width.outputs, plan->width.block)};
    nnc_parallel_for(plan->images.size * work.groups * work.blocks_down * work.blocks_across, task,
                     &work);
    return NNC_OK;
}

EXPORTED int VARIANT(depthwise)(const nnc_depthwise *plan, char *const *operands) {
#ifdef NNC_REAL_F32
    if (plan->expansion.depth) return run(plan, operands, expand_and_convolve_task);
#endif
    return run(plan, operands, plan->group ? convolve_groups_task : convolve_task);
}

EXPORTED int VARIANT(depthwise_gradient)(const nnc_depthwise *plan, char *const *operands) {
    return run(plan, operands, filter_gradient_task);
}

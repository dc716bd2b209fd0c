// The argument blocks of the kernels in item_kernels.h.
#pragma once
#include "shared/arguments.h"

typedef struct {
    int64_t count, per_task;
} nnc_items;

typedef struct {
    nnc_items items;
} nnc_bare_items;

// optimizer_kernels.h

// Operands: the factors to write, and optional run-time hyperparameters that replace `controls`.
typedef struct {
    nnc_items items;
    double controls[3];      // the step, the learning rate, and a factor on the gradient
    int64_t controls_stride; // in elements
    double scale, beta1, beta2, dampening;
    double decay; // 0 unless it is decoupled from the gradient
} nnc_step_settings;

// random_kernels.h

// Operands: a state of 4 words to write, and an optional key of two int64.
typedef struct {
    nnc_items items;
    uint64_t seed, stream;
    int64_t key_stride; // in elements
} nnc_random_seed;

// The source of keys for commands that have no seed of their own. The process has one, which is
// the argument block of every `entropy` step.
typedef struct {
    uint64_t is_seeded, seed;
    uint64_t count; // the keys that have been drawn since it was seeded
} nnc_generator;

// The 32-bit words that one item draws. Changing this changes what every seed gives.
enum { NNC_RANDOM_WORDS = 64 };

// Operands: `count` dense elements to write, and the state.
typedef struct {
    nnc_items items;
    int64_t count;
    uint64_t threshold; // a mask keeps the elements whose words reach this, which may be 2^32
} nnc_random_draw;

// compression_kernels.h

// Operands, both dense: planes of float16, and 8 bytes for each tile. An item is a tile.
typedef struct {
    nnc_items items;
    int64_t height, width;
} nnc_tiled_planes;

// cuda/suppression.cuh, and cpu/suppression.c, whose items are whole lists

// Boxes are decided in groups of 64, so that a bit mask of a group fits one word.
enum { NNC_NMS_GROUP = 64 };

// Operands, each dense with a row per list: the boxes in order of score, an overlap mask and a byte
// `dropped` for each box, their original indices, the indices and the boxes kept so far, and the
// range of the kept boxes that came from the latest group.
typedef struct {
    nnc_items items;
    int64_t length, first; // `first` is where the group at hand starts
    double threshold;
} nnc_suppression;

// fourier_kernels.h

// Operand: the planes -sin, cos and sin of the angles sign · 2π · row · column / order. A chirp has
// column² in place of row · column.
typedef struct {
    nnc_items items;
    int64_t columns, order;
    double sign;
    bool is_chirp;
} nnc_roots;

// grid_kernels.h

typedef enum { NNC_PAD_ZEROS, NNC_PAD_BORDER, NNC_PAD_REFLECTION } nnc_grid_padding;

// Operands: the int64 pixels and the weights, both [taps, points], and this axis's coordinate of
// the first point. The coordinates of successive points lie `rank` apart. An item is a point.
typedef struct {
    nnc_items items;
    int64_t size, rank, taps, earlier_taps;
    nnc_grid_padding padding;
    bool is_normalized, align_corners;
    bool differentiates; // the weights become their derivatives by this axis's coordinate
} nnc_grid_axis;

// Operands, all dense: the image [batch, channels, pixels], the samples [batch, channels, points],
// and the taps' pixels and weights [taps, batch, points].
typedef struct {
    nnc_items items;
    int64_t batch, channels, pixels, points, taps, run;
} nnc_grid_taps;

// histogram_kernels.h

// Operands: a row of `cells` counts for each item, `size` dense values, and any edges as doubles.
// Items take runs of `run` values round-robin.
typedef struct {
    nnc_items items;
    int64_t size, run, cells;
    double min, max, log_rate; // `log_rate` is 0 unless the bins grow
} nnc_histogram;

// pooling_kernels.h

// Operands: the int64 positions to write, and x, laid out as for the pool.
typedef struct {
    nnc_items items;
    nnc_pool pool;
} nnc_pool_positions;

// resampling_kernels.h

// Output i of an axis samples position (i · step + shift) / divisor. It reads the input at or below
// that position or, with a `radius`, all inputs nearer than the radius. Operands: a band and `taps`
// weights for each output, then for the transposed matrix a band for each input and as many
// weights.
typedef struct {
    nnc_items items;
    int64_t inputs, outputs, taps;
    double step, shift, divisor;
    double radius, squeeze, cubic_a;
    double offset; // added to a position that has been rounded to float32
    bool is_cubic, excludes_outside, in_float32, rounds_up;
} nnc_axis_sampling;

// Operands: a dense target [planes, rows, columns], a source like it with `source_rows`, a band
// for each row of the target, and the weights. An item is a patch of one plane.
typedef struct {
    nnc_items items;
    int64_t rows, source_rows, columns;
    int64_t patch_rows, patch_columns;
} nnc_resample;

// roi_kernels.h

// One axis of every roi. Operands: the bands [rois, cells] and double weights [rois, cells, size]
// to write, and the rois as doubles.
typedef struct {
    nnc_items items;
    int64_t size, cells, corner; // `corner` is the column of the rois' lower bound
    double scale, sampling_ratio;
    bool aligned;
} nnc_roi_axis;

// Operands: the image and the cells, both dense with channels last, the rois as doubles, then
// the bands and weights of the height, and those of the width.
typedef struct {
    nnc_items items;
    int64_t rois, height, width, cells_down, cells_across;
    int64_t channels, run; // an item takes a run of channels
} nnc_roi_align;

// Operands: the image and the cells, both dense with channels first, and the rois as doubles. With
// `lists_winners`, each cell gets an int64 instead: 1 plus the offset of the pixel that it takes,
// or 0 for none. That pixel's double weight goes to a fourth operand.
typedef struct {
    nnc_items items;
    int64_t channels, height, width, cells_down, cells_across;
    double scale, sampling_ratio;
    bool interpolates, aligned, lists_winners;
} nnc_roi_pool;

// scan_kernels.h

// An item takes up to this many neighbouring lines, which then share their cache lines.
enum { NNC_SCAN_LINES = 16 };

typedef enum { NNC_REPLACE, NNC_ADD, NNC_MUL, NNC_MIN, NNC_MAX } nnc_update;

// Operands: the target and the source, both of `dtype`, then any int64 offsets into the target.
typedef struct {
    nnc_items items;
    nnc_axis along, across;
    int64_t run;
    nnc_loop_nest starts; // of the items; its first axis counts the runs of `across`
    nnc_dtype dtype;
    nnc_update update;
    bool exclusive;
} nnc_scan;

// determinant_kernels.h

// Operands: the determinants, and the dense square matrices, which are overwritten. For cofactors,
// which replace the matrices, the first is instead scratch with room for two of each matrix.
typedef struct {
    nnc_items items;
    int64_t size;
} nnc_determinant;

// sort_kernels.h

// Operands: the order to write, the dense lists of scores, and for a merge the order so far. An
// order has `length` indices for each list of `score_count` scores.
typedef struct {
    nnc_items items;
    int64_t length, score_count;
    int64_t run;   // how many indices a heap keeps, or the length of the sorted runs
    int64_t piece; // how many indices an item merges: a power of 2, at most 2 · run
    bool ascending;
} nnc_sort;

// Argument types that the kernels of every device use.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// A convolution's window and groups add axes to the 8 of a tensor.
enum { NNC_MAX_AXES = 10, NNC_LOOP_OPERANDS = 12, NNC_MAX_SCALARS = 8 };

typedef enum {
    NNC_FLOAT16,
    NNC_BFLOAT16,
    NNC_FLOAT32,
    NNC_FLOAT64,
    NNC_INT8,
    NNC_UINT8,
    NNC_INT32,
    NNC_INT64,
    NNC_BOOL,
    NNC_INT16,
    NNC_UINT16,
    NNC_UINT32,
    NNC_UINT64,
} nnc_dtype;

typedef union {
    double real;
    int64_t integer;
} nnc_scalar;

typedef struct {
    int64_t size;
    int64_t strides[NNC_LOOP_OPERANDS]; // of each operand, in bytes
} nnc_axis;

// Nested loops over several operands at once. The innermost axis comes first.
typedef struct {
    int64_t rank;
    int64_t count; // the product of the sizes
    nnc_axis axes[NNC_MAX_AXES];
} nnc_loop_nest;

// One spatial axis of a pool. Strides are in bytes.
typedef struct {
    int64_t inputs, outputs;
    int64_t kernel, stride, dilation, before, after;
    int64_t input_stride, output_stride;
} nnc_pool_axis;

// Operands: y and x, or for the gradient, which adds to it, dx, then dy, x and y.
// Channels are adjacent. Gradients have the strides of the tensors that they belong to.
typedef struct {
    nnc_pool_axis batch, depth, height, width;
    int64_t channels;
    bool is_max, counts_padding;
} nnc_pool;

// Operands: the least and the greatest index, as doubles. Indices must lie in [low, high).
typedef struct {
    double low, high;
} nnc_index_range;

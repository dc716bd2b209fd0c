// The argument blocks of the kernels that read or write quantised numbers.
#pragma once
#include "cpu/contract_arguments.h"

// A packed matrix of codes, which codes.h describes. It has three operands: the codes, and the
// optional scales and offsets. bfloat16 numbers are packed like codes of 16 bits.
typedef struct {
    int64_t bits, depth, columns;
    int64_t group; // the depth that shares a scale: a multiple of 8
    int64_t zero;  // what packing adds to each code to make it unsigned
    nnc_dtype scale_dtype, offset_dtype;
} nnc_code_matrix;

// Operands: the packed matrices or the sums of their groups, and the plain codes. The loops have
// one stride, which like `first` counts codes, not bytes.
typedef struct {
    nnc_code_matrix matrix;
    nnc_loop_nest batch, columns, depth;
    int64_t first;
} nnc_code_packing;

// Operands: y, the three of the matrix, and for a gather dense int64 indices. Decoding writes some
// whole panels as rows of y. A gather writes one column of the matrix for each index.
typedef struct {
    nnc_code_matrix matrix;
    int64_t first, count; // of panels, or of indices
    int64_t row_stride;   // of y, in bytes
} nnc_code_decoding;

// The operands of a quantised product follow the five of an nnc_contract. Its loops have strides
// for those up to A's zero points. The others are single numbers. Scales are float32, apart from
// B's, and a zero point has the dtype of its codes. Any of them may be null.
typedef enum {
    NNC_B_SCALE = 5,
    NNC_B_OFFSET,
    NNC_B_SUMS, // the sum of B's codes in each `group`, which only A's zero points need
    NNC_A_SCALE,
    NNC_A_ZERO,
    NNC_C_SCALE,
    NNC_C_ZERO,
    NNC_ADDEND_SCALE, // makes the second addend codes
    NNC_ADDEND_ZERO,
    NNC_ROUNDING_SCALE, // rounds the product to codes before the second addend joins it
    NNC_ROUNDING_ZERO,
} nnc_quantized_operand;

// The limits of a task's workspace. No sum of NNC_MAX_DOT_DEPTH products of bytes overflows int32.
enum { NNC_MAX_DOT_DEPTH = 32768, NNC_MAX_STAGED_BYTES = 262144 };

enum { NNC_MAX_DOT_GROUPS = 1024, NNC_MAX_ROW_GROUPS = 16384 };

// A product whose B is NNC_B_CODES. Only the kind NNC_DOT uses the fields after `b`.
typedef struct {
    nnc_contract product;
    nnc_code_matrix b;
    void *microkernels;         // a `dot_microkernels`
    int64_t group, a_group;     // the depth that shares both operands' scales, and that shares A's
    int64_t a_group_strides[2]; // of A's scales and zero points, in bytes
    bool a_zeros_vary;
    nnc_dtype a_dtype, c_dtype, addend_dtype, rounding_dtype;
    bool clamps;
    float low, high;
} nnc_quantized_contract;

// Operands: the codes, their float32 scales and zero points, x, and scratch for two floats for each
// group. Codes and x are dense rows. If `shares_range`, all groups have one scale and zero point.
typedef struct {
    int64_t rows, length, group;
    bool is_symmetric, shares_range;
} nnc_dynamic_quantization;

// Operands: y, x, x's scale and zero point, and y's. Without a scale, y holds float32 numbers.
typedef struct {
    nnc_pool pool;
    nnc_dtype y_dtype, x_dtype;
} nnc_code_pool;

// Copies an image of bytes to channels-last, and pads it with its zero point. Operands: y, x and an
// optional zero point. Only the sizes, the strides and `before` of the pool's axes are used.
typedef struct {
    nnc_pool geometry;
    int64_t channel_stride; // of x
} nnc_code_padding;

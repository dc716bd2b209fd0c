// The argument blocks of the kernels that do the work of several primitives in one launch.
#pragma once
#include "shared/arguments.h"
#include "shared/row_arguments.h"

// A block may have 48 KiB of shared memory. The rest is left for kernels' own variables.
enum { NNC_CUDA_SHARED_BYTES = 47 * 1024 };

// The formulas that a fused pass can run. Each one lengthens the kernel of all, so these are only
// the common ones. NNC_CUDA_OP_rounding rounds a value to a dtype, as a store would.
typedef enum {
    NNC_CUDA_OP_none,
    NNC_CUDA_OP_rounding,
    NNC_CUDA_OP_add,
    NNC_CUDA_OP_sub,
    NNC_CUDA_OP_mul,
    NNC_CUDA_OP_scale,
    NNC_CUDA_OP_affine,
    NNC_CUDA_OP_ewsum,
    NNC_CUDA_OP_ewprod,
    NNC_CUDA_OP_divide,
    NNC_CUDA_OP_divide_by,
    NNC_CUDA_OP_reciprocal,
    NNC_CUDA_OP_neg,
    NNC_CUDA_OP_abs,
    NNC_CUDA_OP_min,
    NNC_CUDA_OP_max,
    NNC_CUDA_OP_clamp,
    NNC_CUDA_OP_floor,
    NNC_CUDA_OP_round,
    NNC_CUDA_OP_ewexp,
    NNC_CUDA_OP_ewexp_gradient,
    NNC_CUDA_OP_ewlog,
    NNC_CUDA_OP_ewlog_gradient,
    NNC_CUDA_OP_ewsqrt,
    NNC_CUDA_OP_ewsqrt_gradient,
    NNC_CUDA_OP_erf,
    NNC_CUDA_OP_divisor_gradient,
    NNC_CUDA_OP_clamp_gradient,
    NNC_CUDA_OP_equal,
    NNC_CUDA_OP_not_equal,
    NNC_CUDA_OP_less,
    NNC_CUDA_OP_less_equal,
    NNC_CUDA_OP_where,
    NNC_CUDA_OP_masked_fill,
    NNC_CUDA_OP_floored_sum_2,
    NNC_CUDA_OP_floored_sum_3,
    NNC_CUDA_OP_normalize,
    NNC_CUDA_OP_prelu,
    NNC_CUDA_OP_relu,
    NNC_CUDA_OP_relu_gradient,
    NNC_CUDA_OP_leaky_relu,
    NNC_CUDA_OP_leaky_relu_gradient,
    NNC_CUDA_OP_tanh,
    NNC_CUDA_OP_tanh_gradient,
    NNC_CUDA_OP_sigmoid,
    NNC_CUDA_OP_sigmoid_gradient,
    NNC_CUDA_OP_swish,
    NNC_CUDA_OP_swish_gradient,
    NNC_CUDA_OP_gelu,
    NNC_CUDA_OP_gelu_gradient,
    NNC_CUDA_OP_gelu_tanh,
    NNC_CUDA_OP_gelu_tanh_gradient,
    NNC_CUDA_OP_hard_sigmoid,
    NNC_CUDA_OP_hard_sigmoid_gradient,
    NNC_CUDA_OP_hard_swish,
    NNC_CUDA_OP_hard_swish_gradient,
} nnc_cuda_opcode;

enum { NNC_CUDA_FUSED_STEPS = 48, NNC_CUDA_FUSED_SLOTS = 11 };

typedef struct {
    uint8_t opcode, dtype;
    uint8_t slots[6]; // the result, then the inputs
    float scalars[3];
} nnc_cuda_fused_step;

// Operands: the outputs, then the inputs. Each has the slot of its own number.
typedef struct {
    nnc_axis inner;
    nnc_loop_nest outer;
    nnc_dtype dtypes[NNC_LOOP_OPERANDS];
    int32_t output_count, operand_count, slot_count, step_count;
    nnc_cuda_fused_step steps[NNC_CUDA_FUSED_STEPS];
} nnc_cuda_fused;

// The limits of a multi-tensor launch, whose parameter must fit in 4 KiB.
enum { NNC_CUDA_TENSORS = 64, NNC_CUDA_TENSOR_OPERANDS = 420 };

// One map of a multi-tensor launch. Operands: the outputs, then the inputs, each of which is dense
// or a single number. All maps of a launch have the same formula, dtypes, strides and scalars.
typedef struct {
    bool is_last; // false if the launch waits for the next step
    int32_t size;
    uint8_t dtypes[NNC_LOOP_OPERANDS], strides[NNC_LOOP_OPERANDS];
    float scalars[NNC_MAX_SCALARS];
} nnc_cuda_tensor_map;

enum { NNC_CUDA_GEMV_ROWS = 4, NNC_CUDA_GEMV_GROUP = 8, NNC_CUDA_GEMVS = 4 };

// y[row, column] = activation(Σ x[row, k]·w[column, k] + first + second), for a few rows.
// Operands: y, x, w, and optionally w's scale, w's offset, first and second. x and w are dense
// along k, and `depth` and `group` are multiples of NNC_CUDA_GEMV_GROUP.
typedef struct {
    bool is_last; // as in a multi-tensor launch, whose products must have one format of w
    int32_t rows, columns, depth;
    int32_t group; // how many weights along k share a scale
    // In bytes. For the scale and the offset, a row is a group.
    int64_t row_strides[7], column_strides[7];
    nnc_dtype dtypes[7];
    nnc_cuda_opcode activation;
} nnc_cuda_gemv;

// Rows that pass through shared memory, and so may have any float dtype. Operands: those of
// nnc_rows, two optional addends of the source, and optionally a place for their sum.
typedef struct {
    nnc_rows rows;
    nnc_dtype dtypes[10];
} nnc_cuda_staged_rows;

typedef enum { NNC_CUDA_GUARD_HIDDEN, NNC_CUDA_GUARD_NAN, NNC_CUDA_GUARD_NONE } nnc_cuda_guard;

enum { NNC_CUDA_DECODE_FEATURES = 256 };

// Operands: the optional bool `keep` and float bias of the scores, then those that a kernel names.
typedef struct {
    nnc_loop_nest rows; // one for each query of each head; the first axis counts the queries
    int64_t keys;
    int64_t key_strides[NNC_LOOP_OPERANDS];
    int64_t causal_offset;
    int64_t keys_per_part, part_count; // for the decode kernel
    int32_t depth, value_depth;
    nnc_dtype dtypes[NNC_LOOP_OPERANDS];
    float scale, fill;
    nnc_cuda_guard guard;
} nnc_cuda_attention;

// Operands: those of batch_norm.cu, each with an element for each channel.
typedef struct {
    nnc_axis channels;
    nnc_dtype dtypes[NNC_LOOP_OPERANDS];
    int64_t part_count, part_stride, result_stride; // of the partial sums
    double count, epsilon, momentum;
    bool has_gradient;
} nnc_cuda_batch_norm;

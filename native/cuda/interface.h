// The CUDA library's interface to Python: its entry points and its kernels' argument blocks.
#pragma once
#include "cuda/cublas.h"
#include "runtime/run.h"
#include "shared/arguments.h"

typedef struct nnc_cuda_queue nnc_cuda_queue;

// The driver's cuCtxGetCurrent and cuCtxSetCurrent. Python finds them, so nothing links to it.
typedef struct {
    int (*get)(void **context);
    int (*set)(void *context);
} nnc_cuda_contexts;

// Exported as `nnc_cuda`. Each int is an nnc_status, whose reason is in the thread's fault.
typedef struct {
    void (*connect)(nnc_fault *(*last_fault)(void),
                    int (*run)(const nnc_program *, const uintptr_t *),
                    const nnc_cuda_contexts *contexts);
    int (*allocate)(int device, int64_t bytes, uintptr_t *address);
    void (*release)(int device, uintptr_t address);
    int (*copy)(int device, uintptr_t target, uintptr_t source, int64_t bytes);
    // Queues a copy from the host on the legacy stream. The source may change once this returns.
    int (*upload)(int device, uintptr_t target, uintptr_t source, int64_t bytes);
    int (*synchronize)(int device);

    // Without a stream of its `own`, a queue uses the legacy one, and waits for each run.
    int (*open_queue)(int device, bool own, nnc_cuda_queue **queue);
    void (*close_queue)(nnc_cuda_queue *queue);
    int (*run)(nnc_cuda_queue *queue, const nnc_program *program, const uintptr_t *buffers);
    // Reports a bad index of a lookup only when the run has ended, which saves a wait. The program
    // must have no branches, and must overwrite nothing that matters after a failure.
    int (*run_with_late_checks)(nnc_cuda_queue *queue, const nnc_program *program,
                                const uintptr_t *buffers);

    int (*record)(nnc_cuda_queue *queue, void **event);
    int (*wait)(nnc_cuda_queue *queue, void *event);
    int (*check_event)(int device, void *event, bool blocks, bool *passed);
    void (*drop_event)(int device, void *event);
} nnc_cuda_runtime;

// Operands: the outputs, then the inputs.
typedef struct {
    nnc_axis inner;
    nnc_loop_nest outer;
    nnc_dtype dtypes[NNC_LOOP_OPERANDS];
    nnc_scalar scalars[NNC_MAX_SCALARS];
} nnc_cuda_map;

enum { NNC_CUDA_BLOCK = 256, NNC_CUDA_TILE = 32, NNC_CUDA_TERMS = 8, NNC_CUDA_CHUNK = 64 };

// Copies operand 1, which is dense along `rows`, to operand 0, which is dense along `columns`.
// The first two axes of `tiles` count pieces of NNC_CUDA_TILE columns and rows.
typedef struct {
    nnc_axis columns, rows;
    nnc_loop_nest tiles;
    nnc_dtype dtypes[2];
} nnc_cuda_transpose;

// Operands: the output, the inputs x and y, and the centre. A team of threads works on each output,
// and in a round each member takes NNC_CUDA_TERMS terms along `reduced`.
typedef struct {
    nnc_loop_nest kept;
    nnc_axis reduced;
    nnc_loop_nest rounds; // its first axis counts the pieces of `reduced`
    int64_t part_count, rounds_per_part, part_stride;
    int64_t result_stride; // between the outputs of a reducer that has several
    int32_t team;
    int32_t spacing; // from one member's thread to the next: 1, or the outputs in a block
    nnc_dtype dtypes[4];
    double divisor;
    bool takes_root;
    bool needs_finite_centre; // any other centre then counts as 0
} nnc_cuda_reduce;

// One thread for each result. Operands: C, A and B, all of the compute type.
typedef struct {
    nnc_loop_nest kept, outer_depth;
    nnc_axis inner_depth;
} nnc_cuda_product;

typedef struct {
    blas_operation operation;
    blas_data type;
    int64_t leading, batch_stride; // in elements
} nnc_cuda_matrix;

// Column-major, as cuBLAS takes it. Operands: C, A and B.
typedef struct {
    const nnc_cublas *cublas;
    nnc_cuda_matrix c, a, b;
    int64_t m, n, k, batch;
    blas_compute compute;
    bool accumulates;
} nnc_cuda_gemm;

// A batch that no single stride describes, such as the heads of several sequences. Operands: C, A,
// B, and scratch for three addresses per product. The strides of `batches` are multiples of 16.
typedef struct {
    nnc_cuda_gemm gemm;
    nnc_loop_nest batches;
} nnc_cuda_batched_gemm;

// Operands: y, x and int64 indices. Each position of `runs` copies `run_bytes` adjacent bytes.
typedef struct {
    nnc_loop_nest runs;
    int64_t run_bytes, row_count, row_stride;
} nnc_cuda_gather;

// Operands: dx, dy, dense int64 indices, optional float64 weights, scratch for 4 int64 per index,
// and scratch for a row of float64 per NNC_CUDA_CHUNK indices. Index e adds row e % source_count.
typedef struct {
    nnc_loop_nest columns;
    int64_t index_count, row_count, source_count, row_strides[2];
    nnc_dtype dtype;
} nnc_cuda_scatter;

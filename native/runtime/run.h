// Programs: arrays of prepared steps, and the one loop that runs them.
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { NNC_MAX_OPERANDS = 16 };

typedef enum {
    NNC_OK,
    NNC_OVERLAP,
    NNC_NO_MEMORY,
    NNC_BAD_INDEX,
    NNC_DEVICE_FAILED,
    NNC_RAISED, // a Python exception is waiting
} nnc_status;

// Gets the address of each operand's first element, padded with nulls to NNC_MAX_OPERANDS.
// Returns an nnc_status.
typedef int (*nnc_kernel)(const void *arguments, char *const *operands);

typedef struct {
    int64_t buffer; // an index into the run's addresses, or negative for no operand
    int64_t offset; // in bytes
} nnc_operand;

typedef struct {
    nnc_kernel kernel;
    const void *arguments;
    int64_t operand_count;
} nnc_step;

// The memory that an operand may touch: from `low` up to `high` bytes past its buffer's address.
typedef struct {
    int64_t buffer, low, high;
    int64_t in_place_count; // of an input: how many outputs may be the very same view
} nnc_extent;

// The aliasing check before a run: no output may overlap another operand, except in place.
typedef struct {
    const nnc_extent *outputs, *inputs;
    const int64_t *in_place; // the buffers of those outputs, for one input after the other
    int64_t output_count, input_count;
} nnc_hazards;

typedef struct {
    const nnc_step *steps;
    const nnc_operand *operands; // of all steps, one after the other
    nnc_hazards hazards;
    int64_t step_count;
    int64_t stoppable_steps; // later steps update state, so they must run all or not at all
} nnc_program;

typedef struct {
    int64_t step; // negative if the failure belongs to none
    char message[300];
} nnc_fault;

int nnc_run(const nnc_program *program, const uintptr_t *buffers);

// Where and why this thread's last run failed.
nnc_fault *nnc_last_fault(void);

// Names the thread whose long runs pause now and then to let Python handle signals.
void nnc_watch_signals(uintptr_t thread);

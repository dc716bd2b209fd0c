// Replays the arithmetic that a lowering did on sizes. nnc/compiler/tracing.py records it.
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef enum {
    // These set the register `target` from the registers `a` and `b`, as Python would.
    NNC_PLUS,
    NNC_MINUS,
    NNC_TIMES,
    NNC_QUOTIENT,
    NNC_FLOOR_QUOTIENT,
    NNC_REMAINDER,
    NNC_SMALLER,
    NNC_LARGER,
    NNC_FLOOR,
    // Guards: the replay fails unless `a` and `b` compare so.
    NNC_BELOW,
    NNC_NOT_BELOW,
    NNC_EQUAL,
    NNC_UNEQUAL,
    // These write to the result, at the offset `target`.
    NNC_STORE_INTEGER, // the register `a`, in `b` bytes
    NNC_STORE_DOUBLE,  // the register `a`
    NNC_STORE_POINTER, // the address of the result's byte `a`
} nnc_opcode;

typedef struct {
    nnc_opcode opcode;
    int32_t a, b, target;
    bool is_integer; // what Python computed was an int, which has no negative zero
} nnc_instruction;

typedef struct {
    const nnc_instruction *instructions;
    const double *registers; // the constants. The first registers are for the inputs.
    const char *result;      // what the stores change
    int64_t instruction_count, register_count, input_count, result_bytes;
} nnc_trace;

// Fills in `result`. Returns false if a guard fails, or if a number is too large to be exact.
bool nnc_replay(const nnc_trace *trace, const double *inputs, char *result);

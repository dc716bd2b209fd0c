// Control steps, which give a program branches and loops. Such a step has no kernel.
//
// They run on the host, whatever the device. Their state is a few registers behind a copy of the
// run's table of addresses: the counters of loops, and the addresses of the rows that a round reads
// and writes. Other steps use such a row as they would any buffer.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "runtime/run.h"

typedef enum {
    NNC_JUMP,   // goes to `label`
    NNC_SWITCH, // goes to `label` plus the operand, which must be less than `count`
    NNC_START, // begins a loop of `count` rounds, or as many as the operand says if those are fewer
    NNC_CHECK, // goes to `label` if the loop has had all its rounds
    NNC_SEEK,  // points the register `row` at this round's row of the operand
    NNC_REPEAT, // counts the round, and goes to `label`
} nnc_action;

typedef struct {
    nnc_action action;
    int64_t label, count;
    int64_t counter; // the first of a loop's two registers: the rounds so far, and their limit
    int64_t row, row_bytes;
    bool is_reversed;
    bool takes_negative; // a negative index then goes to the label before `label`
    bool reads_bool;     // the operand is a bool, and otherwise an int64
    // Copies from a device, after the work that was queued before. NULL if the host has the memory.
    int (*copy)(int device, uintptr_t target, uintptr_t source, int64_t bytes);
} nnc_control;

typedef struct {
    int64_t step, operand;
} nnc_label;

// A program that has control steps must be the first member of one of these.
typedef struct {
    nnc_program program;
    const nnc_label *labels;
    int64_t buffer_count, register_count;
} nnc_branching_program;

// Takes one control step, and sets `label` if that jumps. Returns an nnc_status.
int nnc_take_control(const nnc_control *control, const char *operand, uintptr_t *registers,
                     int64_t *label);

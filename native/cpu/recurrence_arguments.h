// The argument block of the recurrence and of its gradient.
#pragma once
#include "shared/arguments.h"

typedef enum { NNC_LSTM, NNC_GRU, NNC_RNN_TANH, NNC_RNN_RELU } nnc_cell;

// In bytes. The features of one step of one sequence are adjacent.
typedef struct {
    int64_t direction, time, batch;
} nnc_sequence_strides;

// Operands: y, the rows that `cmd.recurrent` calls `saved`, the dense states h and c, the optional
// int64 lengths, and the packed w_hh of each of two directions. Then the forward takes a GRU's b_hh
// for each direction, and the gradient takes the rows in which to write the gates' gradients.
//
// The forward finds the input's projection in the gates. The gradient reads dy as y, and takes the
// states' gradients from the last step to the first.
typedef struct {
    nnc_cell cell;
    int64_t directions, steps, batch, hidden;
    int64_t gate_count, gate_places[4]; // where i, f, g and o, or r, z and n, lie among the gates
    bool reverses[2];
    bool saves; // if false, the rows have only the parts that the forward itself needs
    nnc_sequence_strides y, saved, dgates;
    int64_t cache_bytes;
} nnc_recurrence;

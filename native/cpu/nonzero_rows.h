// Lets the gradients of a linear layer, dx = dy·wᵀ and dw = xᵀ·dy, skip the rows of dy that are all
// zeros. Training makes many such rows: a padding token has no gradient in any layer, and in the
// last layer, neither has a token that the loss ignores.
//
// The results are those of the whole products, NaN included. A row of zeros still counts if its row
// of x is not finite. And one row of zeros is always multiplied, in case w is not finite, and its
// row of dx is copied to the others.
#pragma once
#include "cpu/contract.h"

INLINE const nnc_row_list *row_list_in(char *const *operands) {
    return (const nnc_row_list *)operands[OPERANDS];
}

#define list_nonzero_rows VARIANT(list_nonzero_rows)
#define list_nonzero_runs VARIANT(list_nonzero_runs)
#define copy_zero_rows VARIANT(copy_zero_rows)

// As list_rows, where `chosen` counts only the listed rows.
void list_nonzero_rows(const partition *work, const iterator *batch, range chosen,
                       row_pointers *rows);

// As list_runs, for the listed ones among the chosen steps of one matrix of the batch.
int64_t list_nonzero_runs(const partition *work, int64_t matrix, range chosen, depth_run *runs);

// Fills in the rows of C that are not listed.
void copy_zero_rows(const nnc_contract *contract, char *const *operands);

// The failures that kernels of every device report.
#pragma once
#include "shared/arguments.h"

typedef struct {
    nnc_index_range range;
    char name[48]; // of the operand
    char rule[64]; // the range in words, where its ends would mean little to a user. Else empty.
} nnc_range_check;

// The same check on the CPU, whose operand is `count` adjacent int64 indices.
typedef struct {
    nnc_range_check check;
    int64_t count;
} nnc_index_check;

// These take the name, then the ends or the rule, then the value that fails the check.
#define NNC_BAD_INDEX_FORMAT "%s must lie in [%.17g, %.17g), found %.17g"
#define NNC_BROKEN_RULE_FORMAT "%s must %s, found %.17g"
#define NNC_NO_ENTROPY_MESSAGE "the system has no random numbers to give: pass a seed"

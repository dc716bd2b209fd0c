// Checks, before each run of a single command, that no output overlaps another operand.
#pragma once
#include "runtime/run.h"

// Compares address ranges only. False means no overlap, but after true the caller must examine the
// strides.
bool nnc_may_overlap(const nnc_hazards *hazards, const uintptr_t *buffers);

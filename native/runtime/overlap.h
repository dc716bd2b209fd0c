// The check, before each run of a single command, that its outputs lie apart from its operands.
#pragma once
#include "runtime/run.h"

// False is certain. After true, the caller must look at the strides.
bool nnc_may_overlap(const nnc_hazards *hazards, const uintptr_t *buffers);

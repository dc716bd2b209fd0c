// Makes a struct of each shared formula, for kernel templates. The includer may define
// USE_FORMULA(name), which follows each struct.
#pragma once

#ifndef USE_FORMULA
#define USE_FORMULA(name)
#endif

#define EXPORT_FORMULA(name, outputs, tensors, arity)                                              \
    struct name##_formula {                                                                        \
        static constexpr int OUTPUTS = outputs, INPUTS = tensors, ARITY = arity;                   \
        INLINE void apply(vec *results, const vec *arguments) {                                    \
            lanewise_##name(results, arguments);                                                   \
        }                                                                                          \
    };                                                                                             \
    USE_FORMULA(name)

FORMULA(copy, 1, vec x) { return x; }

#include "shared/formulas.h"

// Exports a kernel for each element-wise formula.
#include "cuda/packets.cuh"

namespace VARIANT(map) {

#include "cuda/map.cuh"

#define USE_FORMULA(name)                                                                          \
    EXPORTED int VARIANT(formula_##name)(const nnc_cuda_map *map, char *const *operands) {         \
        return launch_map<name##_formula>(*map, operands);                                         \
    }

#include "cuda/formulas.cuh"

} // namespace

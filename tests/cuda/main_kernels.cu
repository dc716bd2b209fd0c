// The element-wise kernels that test_machine_code.py inspects. All of map.cu would take too long.
#include "cuda/packets.cuh"

namespace VARIANT(inspected) {

#include "cuda/formulas.cuh"
#include "cuda/map.cuh"

#define INSPECT(name)                                                                              \
    EXPORTED int name##_map(const nnc_cuda_map *map, char *const *operands) {                      \
        return launch_map<name##_formula>(*map, operands);                                         \
    }

INSPECT(copy)
INSPECT(relu)
INSPECT(add)
INSPECT(gelu)
INSPECT(gelu_gradient)
INSPECT(normalize_gradient)
INSPECT(adam)

} // namespace

// Runs the work-item kernels of shared/item_kernels.h, with one thread for each item.
#include "cuda/kernel.cuh"
#include "shared/generator.h"
#include "shared/item_arguments.h"

namespace VARIANT(items) {

#define ITEM_KERNEL(name, type)                                                                    \
    INLINE void item_##name(const type *arguments, char *const *operands, int64_t item);           \
    KERNEL name##_kernel(JOB(type) job) {                                                          \
        EACH_THREAD (item, job.arguments.items.count)                                              \
            item_##name(&job.arguments, job.operands, item);                                       \
    }                                                                                              \
    EXPORTED int VARIANT(name)(const type *arguments, char *const *operands) {                     \
        return launch(name##_kernel, ceil_div(arguments->items.count, BLOCK), *arguments,          \
                      operands);                                                                   \
    }                                                                                              \
    INLINE void item_##name(const type *arguments, char *const *operands, int64_t item)

#include "shared/item_kernels.h"

#ifdef NNC_REAL_F64
#include "cuda/suppression.cuh"
#endif

struct key {
    uint64_t words[2];
};

KERNEL key_kernel(JOB(key) job) {
    if (threadIdx.x == 0) *(key *)job.operands[0] = job.arguments;
}

EXPORTED int VARIANT(entropy)(nnc_generator *generator, char *const *operands) {
    key fresh;
    if (next_key(generator, fresh.words)) return fail(NNC_DEVICE_FAILED, NNC_NO_ENTROPY_MESSAGE);
    return launch(key_kernel, 1, fresh, operands);
}

} // namespace

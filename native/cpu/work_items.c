// Runs the work-item kernels of shared/item_kernels.h on the thread pool, as a parallel loop over
// their items.
#include "cpu/iterator.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/elements.h"
#include "shared/generator.h"
#include "shared/item_arguments.h"
#include "shared/messages.h"

#define ITEM_KERNEL(name, type)                                                                    \
    INLINE void item_##name(const type *arguments, char *const *operands, int64_t item);           \
    static void task_##name(const void *job, int64_t task) {                                       \
        const kernel_call *call = job;                                                             \
        type arguments = *(const type *)call->arguments;                                           \
        int64_t first = task * arguments.items.per_task;                                           \
        int64_t end = min64(first + arguments.items.per_task, arguments.items.count);              \
        for (int64_t item = first; item < end; item++)                                             \
            item_##name(&arguments, call->operands, item);                                         \
    }                                                                                              \
    EXPORTED int VARIANT(name)(const type *arguments, char *const *operands) {                     \
        int64_t tasks = ceil_div(arguments->items.count, arguments->items.per_task);               \
        nnc_parallel_for(tasks, task_##name, &(kernel_call){arguments, operands});                 \
        return NNC_OK;                                                                             \
    }                                                                                              \
    INLINE void item_##name(const type *arguments, char *const *operands, int64_t item)

#include "shared/item_kernels.h"

EXPORTED int VARIANT(entropy)(nnc_generator *generator, char *const *operands) {
    if (next_key(generator, (uint64_t *)operands[0]) == 0) return NNC_OK;
    strcpy(nnc_last_fault()->message, NNC_NO_ENTROPY_MESSAGE);
    return NNC_DEVICE_FAILED;
}

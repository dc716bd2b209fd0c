#include "runtime/run.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/callers.h"
#include "runtime/control.h"
#include "runtime/overlap.h"
#include "runtime/thread_pool.h"

// Prompt enough for Ctrl-C, and rare enough that waiting for the GIL costs little.
enum { SIGNAL_POLL_MILLISECONDS = 50 };

// Defined by cffi. With no arguments it only gives Python's signal handlers a turn.
int nnc_call_python(const void *arguments, char *const *operands);

static _Thread_local nnc_fault fault;
static atomic_uintptr_t signal_thread;

nnc_fault *nnc_last_fault(void) { return &fault; }

void nnc_watch_signals(uintptr_t thread) { signal_thread = thread; }

static int64_t coarse_milliseconds(void) {
    struct timespec now;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int out_of_memory(void) {
    fault = (nnc_fault){-1, "cannot allocate a thread's working memory"};
    return NNC_NO_MEMORY;
}

// Copies a run's addresses, and leaves room behind them for the registers of its control steps.
static uintptr_t *with_registers(const nnc_branching_program *program, const uintptr_t *buffers) {
    size_t count = (size_t)program->buffer_count;
    uintptr_t *table = calloc(count + (size_t)program->register_count, sizeof *table);
    return table ? memcpy(table, buffers, count * sizeof *table) : NULL;
}

int nnc_run(const nnc_program *program, const uintptr_t *buffers) {
    if (program->hazards.output_count > 0 && nnc_may_overlap(&program->hazards, buffers))
        return NNC_OVERLAP;
    if (!nnc_workspace()) return out_of_memory();

    bool polls = program->step_count > 1 && (uintptr_t)pthread_self() == signal_thread;
    int64_t polled = polls ? coarse_milliseconds() : 0;
    const nnc_operand *operand = program->operands;
    uintptr_t *table = NULL;
    int status = NNC_OK;
    for (int64_t next = 0; next < program->step_count && status == NNC_OK;) {
        int64_t index = next++;
        const nnc_step *step = &program->steps[index];
        char *operands[NNC_MAX_OPERANDS] = {0};
        for (int64_t i = 0; i < step->operand_count; i++, operand++)
            operands[i] = operand->buffer < 0
                              ? NULL
                              : (char *)(buffers[operand->buffer] + (uintptr_t)operand->offset);
        if (step->kernel) {
            status = step->kernel(step->arguments, operands);
        } else {
            const nnc_branching_program *branching = (const nnc_branching_program *)program;
            if (!table) buffers = table = with_registers(branching, buffers);
            if (!table) {
                status = out_of_memory();
                break;
            }
            int64_t label = -1;
            status = nnc_take_control(step->arguments, operands[0], table + branching->buffer_count,
                                      &label);
            if (label >= 0) {
                next = branching->labels[label].step;
                operand = program->operands + branching->labels[label].operand;
            }
        }
        if (status == NNC_OK && polls && index < program->stoppable_steps &&
            coarse_milliseconds() - polled >= SIGNAL_POLL_MILLISECONDS) {
            status = nnc_call_python(NULL, NULL);
            polled = coarse_milliseconds();
        }
        if (status != NNC_OK) fault.step = index;
    }
    if (table) free(table);
    nnc_leave_pool();
    return status;
}

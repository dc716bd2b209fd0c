// A stress test of the thread pool, without Python. Tasks touch only non-atomic memory, so
// ThreadSanitizer reports a race if the pool fails to synchronise them with their caller.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>

#include "runtime/processor.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { CALLERS = 3, ROUNDS = 400, MOST_TASKS = 67, MOST_THREADS = 5, STEPS = 3 };

typedef struct {
    int64_t count, increment, *totals;
} addition;

int nnc_call_python(const void *arguments, char *const *operands) {
    (void)arguments, (void)operands;
    return NNC_OK;
}

static void nap(long microseconds) {
    nanosleep(&(struct timespec){.tv_nsec = 1000 * microseconds}, NULL);
}

static void add_one_total(const void *job, int64_t index) {
    const addition *sum = job;
    int64_t *own = nnc_workspace();
    *own = sum->totals[index];
    if (index % 16 == 1) nap(20); // so that workers get tasks, even on one busy core
    sum->totals[index] = *own + sum->increment;
}

static int add(const void *arguments, char *const *operands) {
    (void)operands;
    nnc_parallel_for(((const addition *)arguments)->count, add_one_total, arguments);
    return NNC_OK;
}

static void *call(void *unused) {
    for (int64_t round = 0; round < ROUNDS; round++) {
        if (round % 29 == 0) nnc_set_thread_count(1 + (round / 29 + 2) % MOST_THREADS);
        if (round % 37 == 0) nap(3000); // long enough for the workers to fall asleep
        int64_t totals[MOST_TASKS] = {0};
        addition sum = {round * 13 % MOST_TASKS, round + 1, totals};
        nnc_step steps[STEPS];
        for (int i = 0; i < STEPS; i++) steps[i] = (nnc_step){.kernel = add, .arguments = &sum};
        nnc_program program = {.steps = steps, .step_count = STEPS, .stoppable_steps = STEPS};
        int status = nnc_run(&program, NULL);
        assert(status == NNC_OK);
        for (int64_t i = 0; i < MOST_TASKS; i++)
            assert(totals[i] == (i < sum.count) * STEPS * sum.increment);
    }
    return unused;
}

int main(void) {
    nnc_watch_signals((uintptr_t)pthread_self());
    call(NULL);
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, NULL);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    printf("%lld\n", (long long)nnc_cache_bytes());
}

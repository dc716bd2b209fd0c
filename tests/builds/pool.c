// A stress test of the thread pool, without Python. Tasks touch only non-atomic memory, so
// ThreadSanitizer reports a race if the pool fails to synchronise them with their caller.
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "runtime/callers.h"
#include "runtime/processor.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { CALLERS = 3, ROUNDS = 400, MOST_TASKS = 67, MOST_THREADS = 5, STEPS = 3, CROWD = 70 };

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

static void call_together(int count, void *(*caller)(void *)) {
    pthread_t callers[count];
    for (int i = 0; i < count; i++) pthread_create(&callers[i], NULL, caller, NULL);
    for (int i = 0; i < count; i++) pthread_join(callers[i], NULL);
}

static void run_kernel(nnc_kernel kernel) {
    nnc_program program = {.steps = &(nnc_step){.kernel = kernel}, .step_count = 1};
    int status = nnc_run(&program, NULL);
    assert(status == NNC_OK);
}

static atomic_int arrived, expected;

static void nothing(const void *job, int64_t index) { (void)job, (void)index; }

// Hangs unless `expected` threads get here at the same time.
static void meet(const void *job, int64_t index) {
    (void)job, (void)index;
    nnc_parallel_for(3, nothing, NULL);
    for (arrived++; arrived < expected;) nap(100);
}

typedef struct {
    pthread_t caller;
    atomic_bool *has_worker;
} pairing;

// Hangs unless `expected` loops have a worker each at the same time. A loop may get two workers if
// its caller is slow to start, and the second must then stay free for another loop.
static void pair_up(const void *job, int64_t index) {
    const pairing *loop = job;
    if (pthread_equal(pthread_self(), loop->caller)) {
        while (arrived < expected) nap(100);
    } else if (!atomic_exchange(loop->has_worker, true)) {
        meet(NULL, index);
    }
}

static int meet_in_pairs(const void *arguments, char *const *operands) {
    (void)arguments, (void)operands;
    atomic_bool has_worker = false;
    nnc_parallel_for(2, pair_up, &(pairing){pthread_self(), &has_worker});
    return NNC_OK;
}

static void *call_with_a_worker(void *unused) {
    run_kernel(meet_in_pairs);
    return unused;
}

static void *call_in_a_crowd(void *unused) {
    nnc_parallel_for(2, nothing, NULL); // takes a slot, if one is left
    meet(NULL, 0);
    int64_t totals[MOST_TASKS] = {0};
    nnc_workspace();
    add(&(addition){MOST_TASKS, 1, totals}, NULL);
    for (int64_t i = 0; i < MOST_TASKS; i++) assert(totals[i] == 1);
    nnc_leave_pool();
    return unused;
}

int main(void) {
    nnc_watch_signals((uintptr_t)pthread_self());
    call(NULL);
    call_together(CALLERS, call);

    // More callers than slots send all workers to stand by.
    nnc_set_thread_count(2 * CALLERS);
    expected = CROWD;
    call_together(CROWD, call_in_a_crowd);
    // Afterwards they return, and every caller gets one of them.
    arrived = 0;
    expected = CALLERS;
    call_together(CALLERS, call_with_a_worker);
    printf("%lld\n", (long long)nnc_cache_bytes());
}

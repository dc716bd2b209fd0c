// The thread pool: a fork-join parallel loop with work stealing, in which the caller works too.
//
// `nnc_parallel_for` gives each thread a contiguous range of the tasks, marks the job open, and
// increments `generation`, which the idle workers watch. Threads claim tasks with an atomic
// increment, first from their own range and then from the others'. When the caller finds no task
// left, it closes the job and waits for `joined` to reach 0. A worker increments `joined` before it
// checks `open`, so either the caller waits for it or it sees that the job is closed. Thus a worker
// that wakes late, or not at all, delays nobody. Idle workers spin for a while, and then sleep on a
// condition variable.
//
// The pool runs one job at a time. A nested or concurrent call runs its tasks serially.
#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

// Waking a thread costs some 50 µs, so workers spin across the gaps between steps and calls.
enum { SPIN_NANOSECONDS = 500000, SPINS_PER_CHECK = 256 };

// One thread's range of tasks. Taking its own range first lets consecutive steps find their data in
// the same core's cache.
typedef struct {
    alignas(64) atomic_int_fast64_t next;
    int64_t end;
} task_range;

static struct {
    atomic_bool taken; // a try-lock, whose holder owns the fields that are not atomic
    atomic_int wanted;
    int started; // the value of `wanted` that the workers were started for
    int worker_count;
    pthread_t workers[NNC_MAX_THREADS];

    alignas(64) atomic_uint generation;
    atomic_bool open, stopping;
    nnc_task task;
    const void *job;
    int range_count;

    alignas(64) atomic_int joined; // a job waits only for workers that joined it
    atomic_int sleepers;
    pthread_mutex_t sleep_lock;
    pthread_cond_t wake;
    task_range ranges[NNC_MAX_THREADS];
} pool;

static pthread_key_t workspace_key;
static _Thread_local void *workspace;

void *nnc_workspace(void) {
    if (!workspace) {
        workspace = aligned_alloc(NNC_WORKSPACE_BYTES, NNC_WORKSPACE_BYTES);
#ifdef MADV_HUGEPAGE
        // One huge page fills the cache's sets evenly, and takes one entry of the TLB.
        if (workspace) madvise(workspace, NNC_WORKSPACE_BYTES, MADV_HUGEPAGE);
#endif
        pthread_setspecific(workspace_key, workspace);
    }
    return workspace;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Yields now and then, in case the thread that is waited for needs this very core.
static void pause_briefly(unsigned spins) {
    if (spins % SPINS_PER_CHECK == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_and_steal_tasks(int self) {
    for (int turn = 0; turn < pool.range_count; turn++) {
        task_range *from = &pool.ranges[(self + turn) % pool.range_count];
        while (atomic_load_explicit(&from->next, memory_order_relaxed) < from->end) {
            int64_t index = atomic_fetch_add_explicit(&from->next, 1, memory_order_relaxed);
            if (index < from->end) pool.task(pool.job, index);
        }
    }
}

static void wake_workers(void) {
    pool.generation++;
    if (pool.sleepers > 0) {
        pthread_mutex_lock(&pool.sleep_lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep_lock);
    }
}

static void wait_for_job(unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % SPINS_PER_CHECK || nanoseconds() < deadline; spins++) {
        if (pool.generation != seen) return;
        pause_briefly(spins);
    }
    pthread_mutex_lock(&pool.sleep_lock);
    pool.sleepers++;
    while (pool.generation == seen) pthread_cond_wait(&pool.wake, &pool.sleep_lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.sleep_lock);
}

static void *work(void *self) {
    if (!nnc_workspace()) return NULL; // the others will steal this thread's tasks
    for (;;) {
        unsigned seen = pool.generation;
        if (pool.stopping) return NULL;
        pool.joined++;
        if (pool.open) run_and_steal_tasks((int)(intptr_t)self);
        pool.joined--;
        wait_for_job(seen);
    }
}

static void restart_workers(void) {
    pool.stopping = true;
    wake_workers();
    while (pool.worker_count > 0) pthread_join(pool.workers[--pool.worker_count], NULL);
    pool.stopping = false;

    // Workers inherit the mask, which leaves signals to Python's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pool.started = pool.wanted;
    for (intptr_t self = 1; self < pool.started; self++)
        pool.worker_count +=
            !pthread_create(&pool.workers[pool.worker_count], NULL, work, (void *)self);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void nnc_parallel_for(int64_t count, nnc_task task, const void *job) {
    if (count < 2 || pool.wanted < 2 || atomic_exchange(&pool.taken, true)) {
        for (int64_t index = 0; index < count; index++) task(job, index);
        return;
    }
    if (pool.started != pool.wanted) restart_workers();

    pool.task = task;
    pool.job = job;
    pool.range_count = count < pool.started ? (int)count : pool.started;
    for (int64_t i = 0, first = 0; i < pool.range_count; i++) {
        atomic_store_explicit(&pool.ranges[i].next, first, memory_order_relaxed);
        first += count / pool.range_count + (i < count % pool.range_count);
        pool.ranges[i].end = first;
    }
    pool.open = true;
    wake_workers();
    run_and_steal_tasks(0);
    pool.open = false;
    for (unsigned spins = 1; pool.joined > 0; spins++) pause_briefly(spins);
    pool.taken = false;
}

int nnc_thread_count(void) { return pool.wanted; }

void nnc_set_thread_count(int count) { pool.wanted = count; }

// A forked child has none of the threads, and may have caught the pool in any state.
static void forget_workers(void) {
    pool.taken = pool.open = pool.stopping = false;
    pool.started = pool.worker_count = 0;
    pool.joined = pool.sleepers = 0;
    pthread_mutex_init(&pool.sleep_lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    pool.wanted = 1;
    forget_workers();
    pthread_atfork(NULL, NULL, forget_workers);
    pthread_key_create(&workspace_key, free);
}

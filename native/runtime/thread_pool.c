// The thread pool: fork-join parallel loops with work stealing, in which the caller works too.
//
// A caller takes a slot with its first loop, and keeps it until its run ends. For each loop it cuts
// the tasks into a contiguous range for each thread, puts the loop into its slot, and increments
// `generation`, which the idle workers watch. Threads claim tasks with an atomic increment, first
// from their own range and then from the others'. When the caller finds no task left, it closes
// the slot and waits for `joined` to reach 0. A worker increments `joined` before it reads the
// slot, so either the caller waits for it or it finds the slot closed. Thus a worker that wakes
// late, or not at all, delays nobody. Idle workers spin for a while, and then sleep.
//
// Concurrent callers share the workers. Each worker prefers one caller, so that all get an equal
// number, and helps the others when that one has no task. Every caller needs a core too, so for
// each caller after the first, one worker stands by. Otherwise the system would preempt a worker in
// the middle of a task, and its caller would wait for a whole time slice.
//
// A loop inside a task runs serially.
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

#include "runtime/callers.h"

// Waking a thread costs some 50 µs, so workers spin across the gaps between steps and calls.
enum { SPIN_NANOSECONDS = 500000, SPINS_PER_CHECK = 256 };
// One for each bit of `taken`. Further callers work alone.
enum { SLOTS = 64 };

// One thread's range of tasks. Taking its own range first lets consecutive steps find their data in
// the same core's cache.
typedef struct {
    alignas(64) atomic_int_fast64_t next;
    int64_t end;
} task_range;

// Its caller writes the other fields only while the slot is not open and no worker has joined.
typedef struct {
    alignas(64) atomic_bool open;
    atomic_int joined;
    nnc_task task;
    const void *job;
    task_range *ranges;
    int range_count;
} slot;

static struct {
    atomic_int wanted, started; // `started` is the value that the workers were started for
    atomic_bool stopping;
    atomic_bool restarting; // a try-lock, whose holder owns the next two fields
    int worker_count;
    pthread_t workers[NNC_MAX_THREADS];

    alignas(64) atomic_uint generation;
    atomic_uint_fast64_t taken; // a bit for each slot that has a caller

    alignas(64) atomic_int sleepers, on_standby;
    pthread_mutex_t sleep_lock;
    pthread_cond_t has_work, has_core;
    slot slots[SLOTS];
} pool;

static _Thread_local struct {
    slot *slot;
    bool is_in_task;
    nnc_task_log *log;
} this_thread;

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

static int caller_count(void) { return __builtin_popcountll(pool.taken); }

// Runs tasks until none is left to claim. With `seen`, it also stops once another loop has opened.
static void run_and_steal_tasks(const slot *loop, int own_range, const unsigned *seen) {
    const nnc_task task = loop->task;
    const void *const job = loop->job;
    task_range *const ranges = loop->ranges;
    for (int turn = 0, count = loop->range_count; turn < count; turn++) {
        task_range *from = &ranges[(own_range + turn) % count];
        while (atomic_load_explicit(&from->next, memory_order_relaxed) < from->end) {
            int64_t index = atomic_fetch_add_explicit(&from->next, 1, memory_order_relaxed);
            if (index < from->end) task(job, index);
            if (seen && pool.generation != *seen) return;
        }
    }
}

static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&pool.sleep_lock);
    pthread_cond_broadcast(condition);
    pthread_mutex_unlock(&pool.sleep_lock);
}

static void announce(void) {
    pool.generation++;
    if (pool.sleepers > 0) wake(&pool.has_work);
}

static void wait_for_loop(unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % SPINS_PER_CHECK || nanoseconds() < deadline; spins++) {
        if (pool.generation != seen) return;
        pause_briefly(spins);
    }
    pthread_mutex_lock(&pool.sleep_lock);
    pool.sleepers++;
    while (pool.generation == seen) pthread_cond_wait(&pool.has_work, &pool.sleep_lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.sleep_lock);
}

// Workers are numbered from 1, and those with the highest numbers give up their cores first.
static bool has_core(int worker) { return worker + caller_count() <= pool.started; }

static void stand_by(int worker) {
    pthread_mutex_lock(&pool.sleep_lock);
    pool.on_standby++;
    while (!has_core(worker) && !pool.stopping) pthread_cond_wait(&pool.has_core, &pool.sleep_lock);
    pool.on_standby--;
    pthread_mutex_unlock(&pool.sleep_lock);
}

// Visits every caller's loop, starting with that of the caller which this worker prefers.
static void help_callers(int worker, unsigned seen) {
    slot *slots[SLOTS];
    int count = 0;
    for (uint64_t taken = pool.taken; taken; taken &= taken - 1)
        slots[count++] = &pool.slots[__builtin_ctzll(taken)];
    for (int turn = 0; turn < count && pool.generation == seen; turn++) {
        slot *loop = slots[(worker - 1 + turn) % count];
        // Joining a closed slot would only delay its caller.
        if (count > 1 && !loop->open) continue;
        loop->joined++;
        if (loop->open) run_and_steal_tasks(loop, 1 + (worker - 1) / count, &seen);
        atomic_fetch_sub(&loop->joined, 1);
    }
}

static void *work(void *number) {
    int worker = (int)(intptr_t)number;
    if (!nnc_workspace()) return NULL; // the others will steal this thread's tasks
    this_thread.is_in_task = true;
    for (;;) {
        unsigned seen = pool.generation;
        if (pool.stopping) return NULL;
        if (has_core(worker)) {
            help_callers(worker, seen);
            wait_for_loop(seen);
        } else {
            stand_by(worker);
        }
    }
}

static void restart_workers(void) {
    if (atomic_exchange(&pool.restarting, true)) return;
    pool.stopping = true;
    announce();
    wake(&pool.has_core);
    while (pool.worker_count > 0) pthread_join(pool.workers[--pool.worker_count], NULL);
    pool.stopping = false;

    // Workers inherit the mask, which leaves signals to Python's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pool.started = pool.wanted;
    for (intptr_t worker = 1; worker < pool.started; worker++)
        pool.worker_count +=
            !pthread_create(&pool.workers[pool.worker_count], NULL, work, (void *)worker);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pool.restarting = false;
}

// Returns this thread's slot, or null if all are taken.
static slot *own_slot(void) {
    for (uint64_t vacant; !this_thread.slot && (vacant = ~(uint64_t)pool.taken);) {
        int index = __builtin_ctzll(vacant);
        if (!(atomic_fetch_or(&pool.taken, 1ull << index) >> index & 1))
            this_thread.slot = &pool.slots[index];
    }
    return this_thread.slot;
}

void nnc_leave_pool(void) {
    // A task may run a program of its own, whose end is not the end of its caller's loop.
    if (!this_thread.slot || this_thread.is_in_task) return;
    atomic_fetch_and(&pool.taken, ~(1ull << (this_thread.slot - pool.slots)));
    this_thread.slot = NULL;
    if (pool.on_standby > 0 && has_core(1)) wake(&pool.has_core);
}

static void share_loop(slot *loop, int threads, int64_t count, nnc_task task, const void *job) {
    int range_count = count < threads ? (int)count : threads;
    task_range ranges[range_count];
    for (int64_t i = 0, first = 0; i < range_count; i++) {
        atomic_init(&ranges[i].next, first);
        first += count / range_count + (i < count % range_count);
        ranges[i].end = first;
    }
    loop->task = task, loop->job = job, loop->ranges = ranges, loop->range_count = range_count;
    loop->open = true;
    announce();
    run_and_steal_tasks(loop, 0, NULL);
    loop->open = false;
    for (unsigned spins = 1; loop->joined > 0; spins++) pause_briefly(spins);
}

static void log_loop(nnc_task_log *log, int64_t count, nnc_task task, const void *job) {
    for (int64_t index = 0; index < count; index++, log->count++) {
        int64_t start = nanoseconds();
        task(job, index);
        if (log->count < log->capacity)
            log->entries[log->count] = (nnc_task_time){index, start, nanoseconds()};
    }
}

// Returns how many threads a loop of this caller can expect, itself included.
static int thread_share(void) {
    if (pool.wanted < 2 || !own_slot()) return 1;
    if (pool.started != pool.wanted) restart_workers();
    int callers = caller_count();
    return (pool.started + callers - 1) / callers;
}

void nnc_parallel_for(int64_t count, nnc_task task, const void *job) {
    if (count < 2 || this_thread.is_in_task) {
        for (int64_t index = 0; index < count; index++) task(job, index);
        return;
    }
    int threads = this_thread.log ? 1 : thread_share();
    this_thread.is_in_task = true;
    if (this_thread.log)
        log_loop(this_thread.log, count, task, job);
    else if (threads > 1)
        share_loop(this_thread.slot, threads, count, task, job);
    else
        for (int64_t index = 0; index < count; index++) task(job, index);
    this_thread.is_in_task = false;
}

void nnc_log_tasks(nnc_task_log *log) { this_thread.log = log; }

int nnc_thread_count(void) { return pool.wanted; }

void nnc_set_thread_count(int count) { pool.wanted = count; }

// A forked child has none of the other threads, and may have caught the pool in any state.
static void forget_workers(void) {
    pool.restarting = pool.stopping = false;
    pool.started = pool.worker_count = 0;
    pool.sleepers = pool.on_standby = 0;
    pool.taken = 0;
    this_thread.slot = NULL;
    for (slot *each = pool.slots; each < pool.slots + SLOTS; each++) {
        each->open = false;
        each->joined = 0;
    }
    pthread_mutex_init(&pool.sleep_lock, NULL);
    pthread_cond_init(&pool.has_work, NULL);
    pthread_cond_init(&pool.has_core, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    pool.wanted = 1;
    forget_workers();
    pthread_atfork(NULL, NULL, forget_workers);
    pthread_key_create(&workspace_key, free);
}

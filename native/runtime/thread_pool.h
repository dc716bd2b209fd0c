// The thread pool, and the working memory that each thread owns.
#pragma once
#include <stdint.h>

enum { NNC_MAX_THREADS = 1024, NNC_WORKSPACE_BYTES = 2097152 };

typedef void (*nnc_task)(const void *job, int64_t index);

// Runs task(job, 0) to task(job, count - 1) in any order and returns when all are done. Concurrent
// callers share the pool's workers.
void nnc_parallel_for(int64_t count, nnc_task task, const void *job);

// Returns this thread's own NNC_WORKSPACE_BYTES of scratch, aligned to a cache line. It is null
// only if the first call in a thread finds no memory, which never happens inside a kernel.
void *nnc_workspace(void);

int nnc_thread_count(void);
void nnc_set_thread_count(int count);

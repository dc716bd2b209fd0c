// What the thread pool keeps for each thread that calls it.
#pragma once
#include <stdint.h>

// Says that this thread has no more loops for now, so that a worker may take over its core.
void nnc_leave_pool(void);

// One task's start and end, in nanoseconds. Index 0 begins a new loop.
typedef struct {
    int64_t index, start, end;
} nnc_task_time;

// `count` goes on growing once the entries are full.
typedef struct {
    nnc_task_time *entries;
    int64_t capacity, count;
} nnc_task_log;

// While this thread has a log, it runs all tasks of its loops itself, in order, and times them.
// That shows how well they would spread over more cores than the machine has. Null ends it.
void nnc_log_tasks(nnc_task_log *log);

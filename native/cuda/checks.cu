// Checks that indices are in range. Reductions have found their least and greatest, and the host
// compares those. It usually waits for them, so that no later step can write after a bad index.
#include "cuda/queue.cuh"

static int borrow_ends(run_state &run) {
    std::lock_guard<std::mutex> turn(run.queue->ends_turn);
    std::vector<double *> &spare = run.queue->spare_ends;
    // A copy into memory that is not pinned would wait for the stream.
    if (spare.empty())
        return status_of(cudaMallocHost((void **)&run.ends, 2 * MOST_LATE_CHECKS * sizeof(double)));
    run.ends = spare.back();
    spare.pop_back();
    return NNC_OK;
}

void return_ends(run_state &run) {
    if (!run.ends) return;
    std::lock_guard<std::mutex> turn(run.queue->ends_turn);
    run.queue->spare_ends.push_back(run.ends);
}

int judge_checks(run_state &run) {
    int count = run.check_count;
    run.check_count = 0;
    for (int i = 0; i < count; i++, run.checks_passed++) {
        const nnc_range_check &check = *run.checks[i];
        const double *found = run.ends + 2 * i;
        if (found[0] >= check.range.low && found[1] < check.range.high) continue;
        run.check_failed = true;
        double bad = found[found[0] >= check.range.low];
        if (*check.rule)
            return fail(NNC_BAD_INDEX, NNC_BROKEN_RULE_FORMAT, check.name, check.rule, bad);
        return fail(NNC_BAD_INDEX, NNC_BAD_INDEX_FORMAT, check.name, check.range.low,
                    check.range.high, bad);
    }
    return NNC_OK;
}

int settle_checks(run_state &run) {
    if (!run.check_count) return NNC_OK;
    int status = status_of(cudaStreamSynchronize(run.queue->stream));
    return status ? status : judge_checks(run);
}

static int queue_check(const nnc_range_check *check, char *const *operands, bool may_be_late) {
    run_state &run = current_run();
    if (int status = run.ends ? NNC_OK : borrow_ends(run)) return status;
    double *ends = run.ends + 2 * run.check_count;
    run.checks[run.check_count++] = check;
    for (int i = 0; i < 2; i++)
        if (int status = status_of(cudaMemcpyAsync(&ends[i], operands[i], sizeof(double),
                                                   cudaMemcpyDeviceToHost, run.queue->stream)))
            return status;
    bool is_late = may_be_late && run.allows_late_checks && run.check_count < MOST_LATE_CHECKS;
    return is_late ? NNC_OK : settle_checks(run);
}

EXPORTED int nnc_require_range_i64(const nnc_range_check *check, char *const *operands) {
    return queue_check(check, operands, false);
}

// For the indices of a gather, which survives bad ones.
EXPORTED int nnc_require_rows_i64(const nnc_range_check *check, char *const *operands) {
    return queue_check(check, operands, true);
}

int64_t step_of_failed_check(const run_state &run, const nnc_program &program) {
    int passed = 0;
    for (int64_t step = 0; step < program.step_count; step++) {
        void *kernel = (void *)program.steps[step].kernel;
        bool checks =
            kernel == (void *)nnc_require_range_i64 || kernel == (void *)nnc_require_rows_i64;
        if (checks && passed++ == run.checks_passed) return step;
    }
    return -1;
}

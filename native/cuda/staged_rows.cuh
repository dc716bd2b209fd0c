// The part of rows.cu that stages rows in shared memory. A team has a buffer for the source, which
// the result replaces, and one for dy. A scale or bias of 16 bits is widened once for the block.
#pragma once

constexpr int WIDTH = 4;
typedef packet<real, WIDTH> group;

static __host__ __device__ inline bool is_widened(const planned_rows &rows, char *const *operands,
                                                  int operand) {
    return operands[operand] && rows.dtypes[operand] != REAL_DTYPE;
}

INLINE void stage(group *buffer, const line &from, int member, int team) {
    for (int at = member; at * WIDTH < from.length; at += team)
        buffer[at] = from.load<WIDTH>(at * WIDTH);
}

// The sum is rounded to the result's dtype, as it would be if it were stored and read back.
template <class Lines> INLINE void stage_sum(group *buffer, Lines line_of, int member, int team) {
    const line source = line_of(SOURCE), total = line_of(SUM);
    nnc_dtype dtype = line_of(RESULT).dtype;
    for (int at = member; at * WIDTH < source.length; at += team) {
        group sum = source.load<WIDTH>(at * WIDTH);
        UNROLLED
            for (int operand = FIRST; operand <= SECOND; operand++) {
                const line addend = line_of(operand);
                if (!addend.start) continue;
                group terms = addend.load<WIDTH>(at * WIDTH);
                UNROLLED
                    for (int i = 0; i < WIDTH; i++) sum.lanes[i] += terms.lanes[i];
            }
        if (dtype != REAL_DTYPE) sum = widened(in_pairs(sum, dtype), dtype);
        if (total.start) total.store(at * WIDTH, sum);
        buffer[at] = sum;
    }
}

template <class Kernel> KERNEL_IN(3) staged_rows_kernel(JOB(planned_rows) job) {
    const planned_rows &rows = job.arguments;
    int team = rows.team, teams = BLOCK / team, member = (int)first_place(team);
    int groups = (int)ceil_div(rows.length, WIDTH);
    group *free = (group *)dynamic_shared(), *affine[2] = {};
    UNROLLED
        for (int i = 0; i < 2; i++) {
            if (!is_widened(rows, job.operands, SCALE + i)) continue;
            affine[i] = free, free += groups;
            line from = float_line(job.operands[SCALE + i], rows.length, rows.dtypes[SCALE + i]);
            stage(affine[i], from, (int)threadIdx.x, BLOCK);
        }
    __syncthreads(); // the scale and the bias are whole
    group *source = free + threadIdx.x / team * groups, *dy = source + teams * groups;

    EACH_BLOCK (block, ceil_div(part_count(rows), teams)) {
        int64_t part = block * teams + threadIdx.x / team, first = part * rows.rows_per_part;
        for (int64_t index = 0; index < min64(rows.rows_per_part, rows.rows.count - first);
             index++) {
            int64_t offsets[STAGED_OPERANDS] = {};
            locate(rows.rows, first + index, offsets);
            auto line_of = [&](int i) {
                char *start = job.operands[i] ? job.operands[i] + offsets[i] : nullptr;
                return float_line(start, rows.length, rows.dtypes[i]);
            };
            if (job.operands[FIRST])
                stage_sum(source, line_of, member, team);
            else
                stage(source, line_of(SOURCE), member, team);
            if (job.operands[DY]) stage(dy, line_of(DY), member, team);
            synchronise_team(team); // the row is whole

            row r = row_at(&rows, job.operands, offsets, part, index);
            r.data[SOURCE] = (real *)source, r.data[DY] = (real *)dy;
            r.data[RESULT] = job.operands[RESULT] ? (real *)source : nullptr;
            UNROLLED
                for (int i = 0; i < 2; i++)
                    if (affine[i]) r.data[SCALE + i] = (real *)affine[i];
            Kernel::run(&r);
            synchronise_team(team); // the result is whole

            // A thread stores the groups that it has staged, so it may stage the next row at once.
            const line result = line_of(RESULT);
            for (int at = member; result.start && at < groups; at += team)
                result.store(at * WIDTH, source[at]);
        }
    }
}

template <class Kernel>
static int launch_staged(const nnc_cuda_staged_rows &staged, char *const *operands) {
    planned_rows rows = plan(staged.rows);
    memcpy(rows.dtypes, staged.dtypes, sizeof rows.dtypes);
    auto shared_bytes = [&] {
        int buffers = BLOCK / rows.team * (operands[DY] ? 2 : 1) +
                      is_widened(rows, operands, SCALE) + is_widened(rows, operands, BIAS);
        return buffers * ceil_div(rows.length, WIDTH) * sizeof(group);
    };
    if (shared_bytes() > NNC_CUDA_SHARED_BYTES) rows.team = BLOCK;
    int64_t blocks = ceil_div(part_count(rows), BLOCK / rows.team);
    return launch(staged_rows_kernel<Kernel>, blocks, rows, operands, shared_bytes());
}

#define STAGED(name)                                                                               \
    EXPORTED int VARIANT(staged_##name)(const nnc_cuda_staged_rows *rows, char *const *operands) { \
        return launch_staged<name##_kernel>(*rows, operands);                                      \
    }

STAGED(softmax_rows)
STAGED(log_softmax_rows)
STAGED(softmax_gradient_rows)
STAGED(norm_rows)
STAGED(norm_gradient_rows)

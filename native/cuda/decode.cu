// Attention for a few queries, as in generating a token, whose scores never reach memory.
//
// A block takes one query and one part of the keys (flash decoding). A team of adjacent lanes takes
// one key at a time, with eight features in each lane. A first loop leaves the part's scores in
// shared memory, and a second weighs the values. If there are several parts, another kernel merges
// them.
#include "cuda/fused_arguments.h"
#include "cuda/packets.cuh"
#include "cuda/teams.cuh"

namespace VARIANT(decoding_attention) {

#include "cuda/attention.cuh"

// Features are adjacent. For each row and part, PARTS has the weighted values, their maximum score
// and the sum of their exponentials.
enum { Q = OWN_OPERANDS, K, V, Y, PARTS, OPERANDS };
// A team asks for this many keys or values before it uses the first.
constexpr int WIDTH = 8, TURNS = 4;
typedef packet<real, WIDTH> group;

struct planned_decode {
    nnc_cuda_attention attention;
    int team;
};

static __shared__ group team_sums[BLOCK];

// The features past the end are zeros.
INLINE group features(char *start, int first, int depth, nnc_dtype dtype) {
    return first < depth ? float_line(start, depth, dtype).load<WIDTH>(first) : group{};
}

// The keys of one block, of which each team takes every `teams`-th.
struct part_of_keys {
    const job<planned_decode> &launch;
    int64_t offsets[OPERANDS], first;
    int count, team;
    real *scores;

    __device__ __forceinline__ char *place(int operand, int key) const {
        return launch.operands[operand] + offsets[operand] +
               (first + key) * launch.arguments.attention.key_strides[operand];
    }

    // Calls `use(key, features)`, also for keys past the end, since a shuffle needs its whole warp.
    template <class Use>
    __device__ __forceinline__ void each(int operand, int depth, Use use) const {
        int teams = BLOCK / team, own = (int)threadIdx.x / team,
            feature = (int)threadIdx.x % team * WIDTH;
        nnc_dtype dtype = launch.arguments.attention.dtypes[operand];
        for (int base = 0; base < count; base += TURNS * teams) {
            group loaded[TURNS] = {};
            UNROLLED
                for (int turn = 0; turn < TURNS; turn++)
                    if (int key = base + turn * teams + own; key < count)
                        loaded[turn] = features(place(operand, key), feature, depth, dtype);
            UNROLLED
                for (int turn = 0; turn < TURNS; turn++)
                    if (base + turn * teams < count) use(base + turn * teams + own, loaded[turn]);
        }
    }
};

// Leaves the masked scores in shared memory, and returns the greatest that this thread has written.
INLINE real take_scores(const part_of_keys &keys) {
    const nnc_cuda_attention &attention = keys.launch.arguments.attention;
    char *const *operands = keys.launch.operands;
    int member = (int)threadIdx.x % keys.team;
    group q = features(operands[Q] + keys.offsets[Q], member * WIDTH, attention.depth,
                       attention.dtypes[Q]);
    real row_max = REAL_LOWEST;
    keys.each(K, attention.depth, [&](int key, const group &k) {
        real score = 0;
        UNROLLED
            for (int i = 0; i < WIDTH; i++) score = multiply_add(q.lanes[i], k.lanes[i], score);
        score = combine_members(score, keys.team, plus) * attention.scale;
        if (member != 0 || key >= keys.count) return;
        if (operands[KEEP] && !*keys.place(KEEP, key)) score = attention.fill;
        if (operands[BIAS]) score += read_element(keys.place(BIAS, key), attention.dtypes[BIAS]);
        row_max = maximum(row_max, keys.scores[key] = score);
    });
    return row_max;
}

INLINE void write_result(const nnc_cuda_attention &attention, char *y, int feature, real sum,
                         real total) {
    nnc_dtype dtype = attention.dtypes[Y];
    write_element(y + feature * size_of_dtype(dtype), dtype,
                  normalised(sum, total, attention.guard));
}

KERNEL_IN(2) decode_kernel(JOB(planned_decode) job) {
    const nnc_cuda_attention &attention = job.arguments.attention;
    int team = job.arguments.team, thread = (int)threadIdx.x, depth = attention.value_depth;
    EACH_BLOCK (block, attention.rows.count * attention.part_count) {
        // Neighbouring blocks take the heads that share keys, and find those in the cache.
        int64_t part = block, row = next_digit(part, attention.rows.count);
        int64_t first = part * attention.keys_per_part, left = visible_keys(attention, row) - first;
        int count = left > 0 ? (int)min64(left, attention.keys_per_part) : 0;
        part_of_keys keys = {job, {}, first, count, team, (real *)dynamic_shared()};
        int64_t (&offsets)[OPERANDS] = keys.offsets;
        locate(attention.rows, row, offsets);

        // The barriers in each block-wide combination also publish the scores.
        real row_max = combine_members(take_scores(keys), BLOCK, maximum), total = 0;
        for (int key = thread; key < count; key += BLOCK)
            total += keys.scores[key] = formula_guarded_attention_exp(keys.scores[key], row_max);
        total = combine_members(total, BLOCK, plus);
        // Only the total records a score of NaN or +infinity, so that a guard can still use the
        // sums.
        if (!(row_max < REAL_HIGHEST)) total = NAN, row_max = REAL_LOWEST;

        group sums = {};
        keys.each(V, depth, [&](int key, const group &v) {
            real weight = key < count ? keys.scores[key] : 0;
            UNROLLED
                for (int i = 0; i < WIDTH; i++)
                    sums.lanes[i] = multiply_add(weight, v.lanes[i], sums.lanes[i]);
        });
        team_sums[thread] = sums;
        __syncthreads(); // all teams have their sums
        if (thread >= depth) continue;
        real sum = 0;
        for (int member = thread / WIDTH; member < BLOCK; member += team)
            sum += team_sums[member].lanes[thread % WIDTH];
        if (attention.part_count == 1) {
            write_result(attention, job.operands[Y] + offsets[Y], thread, sum, total);
            continue;
        }
        real *partial =
            (real *)job.operands[PARTS] + (row * attention.part_count + part) * (depth + 2);
        partial[thread] = sum;
        if (thread == 0) partial[depth] = row_max, partial[depth + 1] = total;
    }
}

KERNEL merge_kernel(JOB(nnc_cuda_attention) job) {
    const nnc_cuda_attention &attention = job.arguments;
    int depth = attention.value_depth, pitch = depth + 2, parts = (int)attention.part_count;
    EACH_THREAD (item, attention.rows.count * depth) {
        int64_t row = item, feature = next_digit(row, depth), offsets[OPERANDS] = {};
        locate(attention.rows, row, offsets);
        const real *partial = (const real *)job.operands[PARTS] + row * parts * pitch;
        real row_max = REAL_LOWEST, sum = 0, total = 0;
        for (int part = 0; part < parts; part++)
            row_max = maximum(row_max, partial[part * pitch + depth]);
        for (int part = 0; part < parts; part++, partial += pitch) {
            real factor = formula_attention_exp(partial[depth], row_max);
            sum = multiply_add(factor, partial[feature], sum);
            total = multiply_add(factor, partial[depth + 1], total);
        }
        write_result(attention, job.operands[Y] + offsets[Y], (int)feature, sum, total);
    }
}

EXPORTED int VARIANT(decode_attention)(const nnc_cuda_attention *attention, char *const *operands) {
    planned_decode planned = {*attention, 1};
    while (planned.team * WIDTH < attention->depth || planned.team * WIDTH < attention->value_depth)
        planned.team *= 2;
    return launch(decode_kernel, attention->rows.count * attention->part_count, planned, operands,
                  attention->keys_per_part * sizeof(real));
}

EXPORTED int VARIANT(merge_attention)(const nnc_cuda_attention *attention, char *const *operands) {
    int64_t items = attention->rows.count * attention->value_depth;
    return launch(merge_kernel, ceil_div(items, BLOCK), *attention, operands);
}

} // namespace

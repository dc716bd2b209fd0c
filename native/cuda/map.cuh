// The kernel of one element-wise formula. A thread takes a group of elements that is 16 bytes wide
// in the output. Include this after packets.cuh.
#pragma once

constexpr int GROUP = 16 / REAL_BYTES, NARROW_GROUP = 8;

struct planned_map {
    nnc_cuda_map map;
    int64_t groups;  // along the inner axis
    uint32_t packed; // a bit for each operand whose whole groups move in one access
};

template <class Formula, int WIDTH>
KERNEL map_kernel(JOB(planned_map) job) {
    constexpr int OUTPUTS = Formula::OUTPUTS, INPUTS = Formula::INPUTS, OPERANDS = OUTPUTS + INPUTS;
    const nnc_cuda_map &map = job.arguments.map;
    vec arguments[Formula::ARITY], results[OUTPUTS];
    UNROLLED
        for (int i = INPUTS; i < Formula::ARITY; i++) {
            const nnc_scalar &scalar = map.scalars[i - INPUTS];
            arguments[i] = REAL_IS_INTEGER ? (real)scalar.integer : (real)scalar.real;
        }
    EACH_THREAD (item, job.arguments.groups * map.outer.count) {
        int64_t row = item, offsets[OPERANDS];
        int64_t first = WIDTH * (map.outer.rank ? next_digit(row, job.arguments.groups) : item);
        UNROLLED
            for (int i = 0; i < OPERANDS; i++) offsets[i] = first * map.inner.strides[i];
        locate(map.outer, row, offsets);
        int count = (int)min64(WIDTH, map.inner.size - first);
        uint32_t packed = count == WIDTH ? job.arguments.packed : 0;

        packet<real, WIDTH> groups[OPERANDS];
        UNROLLED
            for (int i = OUTPUTS; i < OPERANDS; i++)
                groups[i] = load_group<WIDTH>(job.operands[i] + offsets[i], map.inner.strides[i],
                                              count, map.dtypes[i], packed >> i & 1);
        UNROLLED
            for (int lane = 0; lane < WIDTH; lane++) {
                UNROLLED
                    for (int i = OUTPUTS; i < OPERANDS; i++)
                        arguments[i - OUTPUTS] = groups[i].lanes[lane];
                Formula::apply(results, arguments);
                UNROLLED
                    for (int i = 0; i < OUTPUTS; i++) groups[i].lanes[lane] = results[i];
            }
        UNROLLED
            for (int i = 0; i < OUTPUTS; i++)
                store_group<WIDTH>(job.operands[i] + offsets[i], map.inner.strides[i], count,
                                   map.dtypes[i], packed >> i & 1, groups[i]);
    }
}

template <class Formula, int WIDTH = GROUP>
static int launch_map(const nnc_cuda_map &map, char *const *operands) {
    constexpr int OPERANDS = Formula::OUTPUTS + Formula::INPUTS;
    // With more operands than this, wider groups would cost more in registers than they gain.
    if constexpr (REAL_DTYPE == NNC_FLOAT32 && WIDTH == GROUP && OPERANDS <= 4)
        if (is_narrow_float(map.dtypes[0])) return launch_map<Formula, NARROW_GROUP>(map, operands);
    planned_map planned = {
        map, ceil_div(map.inner.size, WIDTH),
        packed_operands(map.inner, map.outer, map.dtypes, operands, OPERANDS, WIDTH)};
    return launch(map_kernel<Formula, WIDTH>, ceil_div(planned.groups * map.outer.count, BLOCK),
                  planned, operands);
}

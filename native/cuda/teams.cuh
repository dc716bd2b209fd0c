// A team is the threads that share a row: a block, a warp, or adjacent lanes of a warp.
#pragma once
#include "cuda/scalar.cuh"

static __shared__ real warp_totals[BLOCK / WARP];

// Every member of the team ends with the same result. All lanes of a warp must call this together.
INLINE vec combine_members(vec value, int team, vec (*combine)(vec, vec)) {
    UNROLLED
        for (int distance = 1; distance < WARP; distance *= 2)
            if (distance < team)
                value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    if (team <= WARP) return value;
    if (threadIdx.x % WARP == 0) warp_totals[threadIdx.x / WARP] = value;
    __syncthreads(); // all have written
    value = warp_totals[0];
    UNROLLED
        for (int warp = 1; warp < BLOCK / WARP; warp++) value = combine(value, warp_totals[warp]);
    __syncthreads(); // all have read
    return value;
}

INLINE void synchronise_team(int team) {
    if (team == WARP)
        __syncwarp();
    else
        __syncthreads();
}

// Runs a block's threads as fibers. Each warp runs as far as its next barrier before the next warp
// starts, forwards in one block and backwards in the next, so a missing barrier reads stale data.
// This file is compiled without sanitizers, and tells AddressSanitizer when stacks change.
#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

extern "C" {
extern char __start_emulated_shared[], __stop_emulated_shared[];
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **, const void *, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *, const void **, size_t *);
}

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr int WARP = 32;

struct context {
    void *registers[5];
    const void *stack;
    size_t stack_bytes;
};

enum state { READY, AT_SHUFFLE, AT_BARRIER, FINISHED };

struct thread {
    state now;
    context *fiber;
    uint64_t offered, received;
    int distance;
};

context scheduler;
std::vector<context *> idle;
std::vector<thread> threads;
const std::function<void()> *body;

__attribute__((noinline, noreturn)) void jump(context *to) { __builtin_longjmp(to->registers, 1); }

void before_switch(const context *to, void **fake_stack) {
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(fake_stack, to->stack, to->stack_bytes);
}

// Each fiber is entered from the scheduler, whose stack is that of whichever thread called.
void after_switch(const context *now, void *fake_stack) {
    if (!__sanitizer_finish_switch_fiber) return;
    if (now == &scheduler)
        __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
    else
        __sanitizer_finish_switch_fiber(fake_stack, &scheduler.stack, &scheduler.stack_bytes);
}

// Unlike swapcontext, this makes no system call.
__attribute__((noinline)) void switch_to(context *from, context *to) {
    void *fake_stack = nullptr;
    before_switch(to, &fake_stack);
    if (!__builtin_setjmp(from->registers)) jump(to);
    after_switch(from, fake_stack);
}

void yield(state reached) {
    thread &self = threads[threadIdx.x];
    self.now = reached;
    switch_to(self.fiber, &scheduler);
}

void fiber_main() {
    after_switch(nullptr, nullptr);
    for (;;) {
        (*body)();
        yield(FINISHED);
    }
}

__attribute__((noinline)) void start_fiber(thread &self) {
    void *stack =
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    self.fiber = new context{{}, stack, STACK_BYTES};
    ucontext_t entry;
    getcontext(&entry);
    entry.uc_stack = {stack, 0, STACK_BYTES};
    makecontext(&entry, fiber_main, 0);
    void *fake_stack = nullptr;
    before_switch(self.fiber, &fake_stack);
    if (!__builtin_setjmp(scheduler.registers)) setcontext(&entry);
    after_switch(&scheduler, fake_stack);
}

void resume(int index) {
    thread &self = threads[index];
    threadIdx.x = index;
    if (!self.fiber && !idle.empty()) {
        self.fiber = idle.back();
        idle.pop_back();
    }
    if (self.fiber)
        switch_to(&scheduler, self.fiber);
    else
        start_fiber(self);
    if (self.now == FINISHED) idle.push_back(self.fiber);
}

int count_in(state wanted, int first, int count) {
    int found = 0;
    for (int index = first; index < first + count; index++) found += threads[index].now == wanted;
    return found;
}

void run_warp(int first, bool backwards) {
    for (;;) {
        for (int lane = 0; lane < WARP; lane++)
            resume(first + (backwards ? WARP - 1 - lane : lane));
        int shuffling = count_in(AT_SHUFFLE, first, WARP);
        if (shuffling == 0) return;
        if (shuffling < WARP) die("only %d lanes of a warp reached a shuffle", shuffling);
        for (int lane = 0; lane < WARP; lane++)
            threads[first + lane].received =
                threads[first + (lane ^ threads[first + lane].distance)].offered;
    }
}

void run_block(int size, bool backwards) {
    memset(__start_emulated_shared, 0xff, __stop_emulated_shared - __start_emulated_shared);
    threads.assign(size, {READY, nullptr, 0, 0, 0});
    for (;;) {
        for (int first = 0; first < size; first += WARP)
            run_warp(backwards ? size - WARP - first : first, backwards);
        int waiting = count_in(AT_BARRIER, 0, size);
        if (waiting == 0) return;
        if (waiting < size)
            die("%d threads left while the others wait at a barrier", size - waiting);
    }
}

} // namespace

uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance) {
    if (mask != 0xffffffffu || distance < 1 || distance >= WARP)
        die("a shuffle must be among all 32 lanes");
    thread &self = threads[threadIdx.x];
    self.offered = bits;
    self.distance = distance;
    yield(AT_SHUFFLE);
    return self.received;
}

char *dynamic_shared;

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread) {
    // Launches alternate too: blocks may run in any order, and some launches have only one.
    static bool backwards;
    backwards = !backwards;
    body = &thread;
    gridDim = grid;
    std::vector<char> shared(shared_bytes);
    dynamic_shared = shared.data();
    for (unsigned turn = 0; turn < grid.x; turn++) {
        blockIdx.x = backwards ? grid.x - 1 - turn : turn;
        shared.assign(shared_bytes, (char)0xff);
        run_block(block.x, backwards != turn % 2);
    }
}

} // namespace

void __syncthreads() { emulator::yield(emulator::AT_BARRIER); }

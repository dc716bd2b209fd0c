// A strict stand-in for CUDA's driver and runtime, with two small devices.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "cuda_runtime.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct CUstream_st {
    int device;
    std::deque<std::function<void()>> waiting;
    uint64_t queued = 0, started = 0;
};

struct CUevent_st {
    int device;
    std::shared_ptr<CUstream_st> stream;
    uint64_t position;
};

namespace emulator {
namespace {

constexpr int DEVICES = 2;
constexpr size_t CAPACITY = size_t(1) << 30;
// Set in every device address. No processor maps it, so the host faults on one.
constexpr uintptr_t DEVICE_BIT = uintptr_t(1) << 55;

struct allocation {
    size_t bytes;
    int device;
};

// Never destroyed, since Python's finalisers may call in during exit.
auto &turn = *new std::recursive_mutex;
auto &allocations = *new std::map<uintptr_t, allocation>;
auto &streams = *new std::map<cudaStream_t, std::shared_ptr<CUstream_st>>;
auto &pinned = *new std::map<const char *, size_t>;
int64_t launches, waits;
size_t used[DEVICES];
bool has_context[DEVICES];
thread_local int current;
thread_local bool is_bound; // to the context of `current`
thread_local cudaError_t last_error;

#define ALONE std::lock_guard<std::recursive_mutex> alone(emulator::turn)

cudaError_t failed(cudaError_t error) { return last_error = error; }

bool is_device(const void *address) { return (uintptr_t)address & DEVICE_BIT; }

char *locate(const void *address, size_t bytes, int device, const char *user) {
    uintptr_t start = (uintptr_t)address & ~DEVICE_BIT;
    if (!is_device(address)) die("%s was given the host address %p", user, address);
    auto found = allocations.upper_bound(start);
    if (found == allocations.begin() ||
        (--found, start + bytes > found->first + found->second.bytes))
        die("%s was given %zu bytes at %p, which leave their allocation", user, bytes, address);
    if (device >= 0 && found->second.device != device)
        die("%s on device %d was given memory of device %d", user, device, found->second.device);
    return (char *)start;
}

void drain(CUstream_st &stream, uint64_t position) {
    int previous = current;
    while (stream.started < position) {
        std::function<void()> work = std::move(stream.waiting.front());
        stream.waiting.pop_front();
        stream.started++;
        current = stream.device;
        work();
    }
    current = previous;
}

void drain_device() {
    for (auto &[handle, stream] : streams)
        if (stream->device == current) drain(*stream, stream->queued);
}

bool is_pinned(const void *address) {
    auto found = pinned.upper_bound((const char *)address);
    return found != pinned.begin() && (--found, address < found->first + found->second);
}

CUstream_st &own_stream(cudaStream_t stream) {
    if (!streams.count(stream)) die("%p is no stream", (void *)stream);
    if (stream->device != current)
        die("a stream of device %d was used on device %d", stream->device, current);
    return *stream;
}

} // namespace

void die(const char *format, ...) {
    va_list values;
    va_start(values, format);
    fputs("CUDA emulator: ", stderr);
    vfprintf(stderr, format, values);
    fputs("\n", stderr);
    abort();
}

char *resolve(const void *address, size_t bytes, const char *user) {
    ALONE;
    return locate(address, bytes, current, user);
}

void count_launch() {
    ALONE;
    launches++;
}

// The legacy stream waits for all others, so its own work may as well run at once.
void enqueue(cudaStream_t stream, std::function<void()> work) {
    ALONE;
    if (stream == cudaStreamLegacy) {
        drain_device();
        work();
    } else {
        own_stream(stream).waiting.push_back(std::move(work));
        stream->queued++;
    }
}

} // namespace

using namespace emulator;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char *cudaGetErrorName(cudaError_t error) {
    return error == cudaErrorInvalidConfiguration ? "cudaErrorInvalidConfiguration" : "cudaError";
}

const char *cudaGetErrorString(cudaError_t) { return "emulated"; }

cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return failed(cudaErrorInvalidDevice);
    has_context[device] = is_bound = true;
    return current = device, cudaSuccess;
}

// A single multiprocessor keeps grids small, so that modest tests make kernels loop.
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
    return *value = 1, cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return cudaStreamSynchronize(cudaStreamLegacy); }

cudaError_t cudaMalloc(void **address, size_t bytes) {
    ALONE;
    void *block;
    if (bytes > CAPACITY - used[current] || posix_memalign(&block, 256, bytes))
        return failed(cudaErrorMemoryAllocation);
    memset(block, 0xff, bytes);
    used[current] += bytes;
    allocations[(uintptr_t)block] = {bytes, current};
    *address = (void *)((uintptr_t)block | DEVICE_BIT);
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    ALONE;
    drain_device();
    char *block = resolve(address, 0, "cudaFree");
    used[current] -= allocations.at((uintptr_t)block).bytes;
    allocations.erase((uintptr_t)block);
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **address, size_t bytes) {
    ALONE;
    pinned[(char *)(*address = memset(malloc(bytes), 0xff, bytes))] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) {
    ALONE;
    if (!pinned.erase((char *)address)) die("%p is not pinned", address);
    return free(address), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (kind == cudaMemcpyDeviceToHost && (is_device(to) || !is_device(from)))
        die("a copy goes the wrong way");
    ALONE;
    launches++;
    waits += !is_device(to) && !is_pinned(to); // such a copy has ended when it returns
    enqueue(stream, [=] {
        memcpy(is_device(to) ? locate(to, bytes, -1, "a copy") : to,
               is_device(from) ? locate(from, bytes, -1, "a copy") : from, bytes);
    });
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *created) {
    ALONE;
    auto stream = std::make_shared<CUstream_st>();
    stream->device = current;
    streams[ *created = stream.get()] = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    ALONE;
    drain(own_stream(stream), stream->queued);
    streams.erase(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ALONE;
    waits++;
    if (stream == cudaStreamLegacy)
        drain_device();
    else
        drain(own_stream(stream), stream->queued);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    enqueue(stream, [mark = *event] { drain(*mark.stream, mark.position); });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    return *event = new CUevent_st{current, nullptr, 0}, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ALONE;
    if (event->device != own_stream(stream).device) die("an event was recorded on another device");
    *event = {current, streams[stream], stream->queued};
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ALONE;
    return event->stream->started >= event->position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ALONE;
    drain(*event->stream, event->position);
    return cudaSuccess;
}

EXPORTED int64_t emulated_launches() { return launches; }

EXPORTED int64_t emulated_waits() { return waits; }

// The driver, as far as Python asks it. Tests choose its version and its devices.

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

EXPORTED int cuDriverGetVersion(int *version) {
    return *version = setting("EMULATED_DRIVER", 13000), 0;
}

EXPORTED int cuInit(unsigned) { return setting("EMULATED_DEVICES", DEVICES) ? 0 : 100; }

EXPORTED int cuCtxGetCurrent(void **context) {
    return *context = is_bound ? &has_context[current] : nullptr, 0;
}

EXPORTED int cuCtxSetCurrent(void *context) {
    is_bound = context;
    return current = context ? (int)((bool *)context - has_context) : 0, 0;
}

EXPORTED int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = has_context[device], 0;
}

EXPORTED int cuDeviceGetCount(int *count) {
    return *count = setting("EMULATED_DEVICES", DEVICES), 0;
}

EXPORTED int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }

EXPORTED int cuDeviceGetName(char *name, int length, int) {
    return snprintf(name, length, "Emulator"), 0;
}

EXPORTED int cuDeviceGetAttribute(int *value, int attribute, int) {
    if (attribute != 75 && attribute != 76)
        die("attribute %d is not the compute capability", attribute);
    return *value = attribute == 75 ? 9 : 0, 0;
}

// The null GPU: a stand-in for CUDA's runtime, its driver and cuBLAS, preloaded under a real CUDA build of torch.
//
// Kernels do nothing, and device memory is only address space. This file holds the calls whose answers matter;
// `build` makes every other call report success. ../README.md lists the settings and the counters.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// ---- Settings and counters, which card.py reads and changes

enum { MAX_CARDS = 8, PAGE_BYTES = 4096, CUDA_VERSION_NUMBER = 13000 };

// In the order of `Counts` in card.py.
struct counters {
    atomic_long host_syncs;     // waits for a whole stream or device
    atomic_long illegal_calls;  // inside a capture
    atomic_long captures;
    atomic_long replays;
    atomic_long awaited_replays;  // how many of `replays` the host has waited for
    atomic_long default_stream_replays;
    atomic_long default_stream_upload_bytes;
    atomic_long pinned_bytes;
};

struct card {
    atomic_long total_bytes, used_bytes, peak_bytes;
};

static struct counters own_counters;
struct counters *null_gpu_counters = &own_counters;
struct card null_gpu_cards[MAX_CARDS];
static int card_count, compute_capability;
static _Thread_local int current_card;

static long setting(const char *name, long otherwise) {
    const char *value = getenv(name);
    return value && *value ? atol(value) : otherwise;
}

// A test that starts a server reads the server's counters from this file.
static void share_counters(const char *path) {
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof own_counters)) {
        perror(path);
        exit(1);
    }
    null_gpu_counters = mmap(NULL, sizeof own_counters, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

__attribute__((constructor)) static void read_settings(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *counters = getenv("NULL_GPU_COUNTERS");
    card_count = visible && !*visible ? 0 : setting("NULL_GPU_CARDS", 1);
    if (card_count > MAX_CARDS) card_count = MAX_CARDS;
    compute_capability = setting("NULL_GPU_SM", 90);
    for (int card = 0; card < card_count; card++)
        null_gpu_cards[card].total_bytes = setting("NULL_GPU_MIB", 81559) << 20;
    if (counters) share_counters(counters);
}

// ---- Errors and handles

static _Thread_local cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

// Unique, and never followed.
static void *new_handle(void) {
    static atomic_uintptr_t next = PAGE_BYTES;
    return (void *)(next += 64);
}

// ---- Captures. Each belongs to the thread that began it, as in CUDA's thread-local mode.

static _Thread_local struct {
    bool active, spoiled;
    cudaStream_t stream;
    cudaGraph_t graph;
} capture;
static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// For what a graph must not hold, whether or not CUDA would object. True if this thread is capturing.
static bool count_if_capturing(const char *call) {
    if (!capture.active) return false;
    null_gpu_counters->illegal_calls++;
    fprintf(stderr, "null GPU: %s during a capture\n", call);
    return true;
}

// For what CUDA refuses: the call fails, and so does the capture when it ends.
static cudaError_t refuse_if_capturing(const char *call) {
    if (!count_if_capturing(call)) return cudaSuccess;
    capture.spoiled = true;
    return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (!stream) return fail(cudaErrorStreamCaptureUnsupported);
    capture.active = true;
    capture.spoiled = false;
    capture.stream = stream;
    capture.graph = new_handle();
    null_gpu_counters->captures++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture.active = false;
    *graph = capture.spoiled ? NULL : capture.graph;
    return capture.spoiled ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = capture.active && stream == capture.stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    if (id) *id = (uintptr_t)capture.graph;
    if (graph) *graph = capture.graph;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;  // torch warns of a graph with none
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags) {
    *runnable = new_handle();
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    null_gpu_counters->replays++;
    if (!stream) null_gpu_counters->default_stream_replays++;
    return refuse_if_capturing("a replay");
}

// ---- Cards. Apart from memory and compute capability, each is an H100.

cudaError_t cudaGetDeviceCount(int *count) {
    *count = card_count;
    return card_count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *card) {
    *card = current_card;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
    if (card < 0 || card >= card_count) return fail(cudaErrorInvalidDevice);
    current_card = card;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_VERSION_NUMBER;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

static int attribute(enum cudaDeviceAttr which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return compute_capability / 10;
        case cudaDevAttrComputeCapabilityMinor: return compute_capability % 10;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate: return 1980000;  // kHz
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrIntegrated: return 0;
        default: return 1;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int card) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int card) {
    *properties = (struct cudaDeviceProp){
        .name = "Null GPU",
        .uuid = {{card + 1}},
        .totalGlobalMem = null_gpu_cards[card].total_bytes,
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
        .l2CacheSize = 50 << 20,
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 64},
        .maxBlocksPerMultiProcessor = 32,
    };
    return cudaSuccess;
}

// ---- Memory

// The page before a block says whose it is. The block itself cannot be touched, so host code that tries crashes.
struct block_header {
    struct card *card;
    size_t bytes;
};

static void *address_space(size_t bytes, int protection) {
    return mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    // torch's allocator relaxes the mode while it grows a graph's pool.
    if (thread_mode != cudaStreamCaptureModeRelaxed && refuse_if_capturing("cudaMalloc")) return last_error;
    struct card *card = &null_gpu_cards[current_card];
    if (card->used_bytes + (long)bytes > card->total_bytes) return fail(cudaErrorMemoryAllocation);
    struct block_header *header = address_space(PAGE_BYTES + bytes, PROT_NONE);
    if (header == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    mprotect(header, PAGE_BYTES, PROT_READ | PROT_WRITE);
    *header = (struct block_header){card, bytes};
    long used = card->used_bytes += bytes;
    if (used > card->peak_bytes) card->peak_bytes = used;
    *pointer = (char *)header + PAGE_BYTES;
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    if (!pointer) return cudaSuccess;
    if (thread_mode != cudaStreamCaptureModeRelaxed && refuse_if_capturing("cudaFree")) return last_error;
    struct block_header *header = (void *)((char *)pointer - PAGE_BYTES);
    header->card->used_bytes -= header->bytes;
    munmap(header, PAGE_BYTES + header->bytes);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    struct card *card = &null_gpu_cards[current_card];
    long left = card->total_bytes - card->used_bytes;  // a test may shrink the card below what is in use
    *free_bytes = left > 0 ? left : 0;
    *total_bytes = card->total_bytes;
    return cudaSuccess;
}

// Pinned memory is ordinary memory that is never given back.
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    *pointer = address_space(bytes + 1, PROT_READ | PROT_WRITE);
    if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    null_gpu_counters->pinned_bytes += bytes;
    return cudaSuccess;
}

// So every host tensor claims to be pinned already.
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeHost};
    return cudaSuccess;
}

// Whole pages of a large block are dropped instead of written, so that weights kept on the host take no memory.
static void clear(char *start, size_t bytes) {
    size_t head = -(uintptr_t)start % PAGE_BYTES, pages = (bytes - head) / PAGE_BYTES * PAGE_BYTES;
    if (bytes < 1 << 20 || madvise(start + head, pages, MADV_DONTNEED)) head = pages = 0;
    memset(start, 0, head);
    memset(start + head + pages, 0, bytes - head - pages);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind != cudaMemcpyDeviceToDevice) count_if_capturing("a copy to or from the host");
    if (kind == cudaMemcpyHostToDevice && !stream) null_gpu_counters->default_stream_upload_bytes += bytes;
    if (kind == cudaMemcpyDeviceToHost) clear(to, bytes);
    // A lone byte is the answer to a question such as `isfinite().all()`, and reads as yes.
    if (kind == cudaMemcpyDeviceToHost && bytes == 1) *(bool *)to = true;
    return cudaSuccess;
}

// ---- Streams and events. All replays form one queue, and count as running until the host has waited for them.

struct CUevent_st {
    long replays_before;
};

static void await_replays(long count) {
    if (count > null_gpu_counters->awaited_replays) null_gpu_counters->awaited_replays = count;
}

static cudaError_t host_sync(const char *call) {
    null_gpu_counters->host_syncs++;
    await_replays(null_gpu_counters->replays);
    return refuse_if_capturing(call);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_sync("a wait for a stream"); }

cudaError_t cudaDeviceSynchronize(void) { return host_sync("a wait for the device"); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    count_if_capturing("a join of two streams");
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->replays_before = null_gpu_counters->replays;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    await_replays(event->replays_before);
    return refuse_if_capturing("a wait for an event");
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 5;
    return cudaSuccess;
}

// ---- torch's own kernels

static cudaError_t launch(cudaStream_t stream) {
    if (stream != capture.stream) count_if_capturing("a launch on another stream");  // the graph would lack it
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return launch(stream);
}

// nvcc turns `kernel<<<grid, block, shared_bytes, stream>>>()` into the next three calls.
static _Thread_local cudaStream_t configured_stream;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    configured_stream = stream;
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *stream = configured_stream;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
    return launch(stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .binaryVersion = compute_capability,
        .ptxVersion = compute_capability,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int block_size,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}

// ---- The driver, through which Triton loads and launches its kernels. Its numbers for attributes are the runtime's.

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }

int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }

int cuDeviceGetAttribute(int *value, int which, int card) { return cudaDeviceGetAttribute(value, which, card); }

int cuCtxGetDevice(int *card) { return cudaGetDevice(card); }

int cuDeviceGet(int *card, int ordinal) {
    *card = ordinal;
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = &null_gpu_cards[current_card];
    return 0;
}

int cuDevicePrimaryCtxGetState(int card, unsigned *flags, int *active) {
    *flags = 0;
    *active = true;
    return 0;
}

int cuModuleLoadData(void **module, const void *image) {
    count_if_capturing("loading a kernel");
    *module = new_handle();
    return 0;
}

int cuModuleLoad(void **module, const char *path) { return cuModuleLoadData(module, NULL); }

int cuModuleGetFunction(void **kernel, void *module, const char *name) {
    *kernel = new_handle();
    return 0;
}

int cuFuncGetAttribute(int *value, int which, void *kernel) {
    enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
    *value = which == MAX_THREADS_PER_BLOCK ? attribute(cudaDevAttrMaxThreadsPerBlock) : which == REGISTERS ? 32 : 0;
    return 0;
}

// Triton asks only for a pointer's address on the device.
int cuPointerGetAttribute(uint64_t *value, int which, uint64_t pointer) {
    *value = pointer;
    return 0;
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, cudaStream_t stream, void **arguments, void **extra) {
    return launch(stream);
}

// ---- cuBLAS

int cublasCreate_v2(void **handle) {
    count_if_capturing("cublasCreate");
    *handle = new_handle();
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

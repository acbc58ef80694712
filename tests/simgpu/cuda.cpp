// The CUDA runtime, driver and cuBLAS calls that torch makes. Copies, fills, sleeps and a little integer arithmetic are
// real; other kernels only take their place in the stream's order.
#include "device.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <driver_types.h>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <vector>

namespace {

using Mark = std::shared_ptr<std::atomic<bool>>;
struct Event {
    std::mutex lock;
    Mark mark;
    Mark get() { std::lock_guard<std::mutex> held(lock); return mark; }
};
struct Block { size_t size; bool pinned; };
struct Kernel { enum { SLEEP, FILL, ADD, SUM, MAX } kind; int width; };
struct State {
    std::mutex lock;
    std::vector<Stream*> streams;
    std::map<const char*, Block> blocks;
    std::map<const void*, Kernel> kernels;
    size_t used = 0;
};

State& state() { static State* it = new State; return *it; }  // never destroyed: threads outlive main
std::atomic<int> sticky{0};
std::atomic<bool> active{false};
thread_local int device = 0, last_error = 0;
thread_local void* configured_stream = nullptr;

using Graph = std::vector<std::function<void(Stream&)>>;
std::atomic<Graph*> capturing{nullptr};
std::atomic<bool> capture_broken{false};
std::atomic<long> captures{0}, counted_thread{0}, counted_queries{0};
thread_local bool captures_here = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

size_t capacity() { return setting("SIMGPU_MEMORY_MB", 16384) << 20; }
int result(int error = 0) { return (error = sticky ? sticky.load() : error) ? last_error = error : 0; }

int allocate(void** pointer, size_t size, bool pinned) {
    std::lock_guard<std::mutex> held(state().lock);
    if (sticky || (!pinned && state().used + size > capacity())) return result(cudaErrorMemoryAllocation);
    *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    state().blocks[(char*)*pointer] = {size, pinned};
    state().used += pinned ? 0 : size;
    active = true;
    return 0;
}

const Block* block_of(const void* pointer) {
    std::lock_guard<std::mutex> held(state().lock);
    auto after = state().blocks.upper_bound((const char*)pointer);
    if (after == state().blocks.begin()) return nullptr;
    --after;
    return (const char*)pointer < after->first + after->second.size ? &after->second : nullptr;
}

// The int64 arithmetic is what torch's object collectives need. The offsets are those of torch's ReduceOp.
std::function<void()> work_of(Kernel kernel, void** arguments) {
    char* first = (char*)arguments[0];
    if (kernel.kind == Kernel::FILL) {
        long value = 0, count = *(int*)first, width = kernel.width;
        memcpy(&value, arguments[1], width);
        return [=, to = *(char**)arguments[2]] { for (long i = 0; i < count; i++) memcpy(to + i * width, &value, width); };
    }
    if (kernel.kind == Kernel::ADD) {
        long *factors = (long*)arguments[1], **data = (long**)arguments[2], step = factors[0] * factors[1];
        return [=, count = *(int*)first, to = data[0], from = data[1]] { for (int i = 0; i < count; i++) to[i] = from[i] + step; };
    }
    long count = *(int*)(first + 20), *from = *(long**)(first + 992), *to = *(long**)(first + 1000);
    if (*(int*)(first + 24) != 1 || !block_of(from) || !block_of(to)) return [] {};
    return [=] { *to = kernel.kind == Kernel::MAX ? *std::max_element(from, from + count) : std::accumulate(from, from + count, 0L); };
}

int launch(const void* function, void** arguments, void* handle) {
    Stream& stream = Stream::of(handle);
    auto known = state().kernels.find(function);
    if (known == state().kernels.end()) {
        stream.run([] {});
    } else if (known->second.kind == Kernel::SLEEP) {
        long cycles = *(long*)arguments[0];  // at 2 GHz, near an H100's clock
        stream.push([cycles] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles / 2)); });
    } else {
        stream.run(work_of(known->second, arguments));
    }
    return result();
}

}  // namespace

Stream& Stream::of(void* handle) {
    static Stream* standard = create();
    return (unsigned long)handle <= 2 ? *standard : *(Stream*)handle;
}

Stream* Stream::create() {
    std::lock_guard<std::mutex> held(state().lock);
    return state().streams.emplace_back(new Stream);
}

void Stream::drain_all() {
    state().lock.lock();
    std::vector<Stream*> streams = state().streams;
    state().lock.unlock();
    for (Stream* stream : streams) stream->drain();
}

bool Stream::capture(std::function<void(Stream&)> launch) {
    if (captures_here) capturing.load()->push_back(std::move(launch));
    return captures_here;
}

void Stream::push(std::function<void()> work) {
    if (captures_here && capture([work](Stream& stream) { stream.push(work); })) return;
    spin_until([&] { return pushed_ - done_ < 1024 || sticky; });
    std::lock_guard<std::mutex> held(lock_);
    queue_.push_back(std::move(work));
    pushed_++;
    if (!serving_) std::thread(&Stream::serve, this).detach();
    serving_ = true;
    wake_.notify_one();
}

void Stream::run(std::function<void()> work) { idle() && !captures_here ? work() : push(std::move(work)); }

void Stream::drain() {
    unsigned long target = pushed_;
    spin_until([&] { return done_ >= target || sticky; });
}

void Stream::serve() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (;; done_++) {
        std::unique_lock<std::mutex> held(lock_);
        wake_.wait(held, [&] { return !queue_.empty(); });
        std::function<void()> work = std::move(queue_.front());
        queue_.pop_front();
        held.unlock();
        work();
    }
}

// For jobs, through ctypes.CDLL(None): every later call fails with this CUDA error, such as 214 (ECC) or 700.
API simgpu_fail(int error) { sticky = error; return 0; }

// For jobs too: count the event queries of one thread, by its id in the kernel, and return the count so far.
API simgpu_queries_of(int thread) { counted_thread = thread; return counted_queries; }

// Devices

API cudaGetDeviceCount(int* count) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = visible ? *visible != 0 : setting("SIMGPU_DEVICES", 8);
    for (; visible && *visible; visible++) *count += *visible == ',';
    return *count ? 0 : cudaErrorNoDevice;
}
API cudaGetDevice(int* number) { *number = device; return 0; }
API cudaSetDevice(int number) {
    int count;
    cudaGetDeviceCount(&count);
    if (number < 0 || number >= count) return result(cudaErrorInvalidDevice);
    device = number;
    active = true;
    return 0;
}
API cudaGetDeviceProperties(cudaDeviceProp* it, int number) {
    memset(it, 0, sizeof *it);
    strcpy(it->name, "Simulated GPU");
    it->major = 9;
    it->totalGlobalMem = capacity();
    it->multiProcessorCount = 132;
    it->warpSize = 32;
    it->maxThreadsPerBlock = it->maxThreadsDim[0] = it->maxThreadsDim[1] = 1024;
    it->maxThreadsDim[2] = 64;
    it->maxThreadsPerMultiProcessor = 2048;
    it->maxBlocksPerMultiProcessor = 32;
    it->maxGridSize[0] = 2147483647;
    it->maxGridSize[1] = it->maxGridSize[2] = it->regsPerBlock = it->regsPerMultiprocessor = 65535;
    it->sharedMemPerBlock = it->sharedMemPerBlockOptin = it->sharedMemPerMultiprocessor = 49152;
    it->pciBusID = number;
    return 0;
}
API cudaGetDeviceProperties_v2(cudaDeviceProp* it, int number) { return cudaGetDeviceProperties(it, number); }
API cudaDeviceGetAttribute(int* value, int, int) { *value = 1; return 0; }
API cudaDeviceGetPCIBusId(char* text, int size, int number) { snprintf(text, size, "0000:%02x:00.0", number); return 0; }
API cudaDeviceCanAccessPeer(int* can, int, int) { *can = 0; return 0; }
API cudaDriverGetVersion(int* version) { *version = 13000; return 0; }
API cudaRuntimeGetVersion(int* version) { *version = 13000; return 0; }
API cudaPeekAtLastError() { return sticky ? sticky.load() : last_error; }
API cudaGetLastError() { int error = cudaPeekAtLastError(); last_error = 0; return error; }
API cudaDeviceSynchronize() { Stream::drain_all(); return result(); }

// Memory

API cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, false); }
API cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, true); }
API cudaFree(void* pointer) {
    Stream::drain_all();
    std::lock_guard<std::mutex> held(state().lock);
    if (auto found = state().blocks.extract((char*)pointer)) {
        state().used -= found.mapped().pinned ? 0 : found.mapped().size;
        munmap(pointer, found.mapped().size + 1);
    }
    return result();
}
API cudaFreeHost(void* pointer) { return cudaFree(pointer); }
API cudaMemGetInfo(size_t* free, size_t* total) { *total = capacity(); *free = *total - state().used; return result(); }
API cudaPointerGetAttributes(cudaPointerAttributes* it, const void* pointer) {
    const Block* block = block_of(pointer);
    memset(it, 0, sizeof *it);
    it->type = !block ? cudaMemoryTypeUnregistered : block->pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    it->device = device;
    return 0;
}
API cudaMemcpyAsync(void* to, const void* from, size_t size, int, void* handle) {
    Stream& stream = Stream::of(handle);
    if (!block_of(from) && block_of(to)) {  // pageable memory is staged
        stream.run([to, staged = std::string((const char*)from, size)] { memcpy(to, staged.data(), staged.size()); });
    } else {
        stream.run([=] { memmove(to, from, size); });
        if (!block_of(to)) stream.drain();
    }
    return result();
}
API cudaMemcpy(void* to, const void* from, size_t size, int kind) {
    cudaMemcpyAsync(to, from, size, kind, nullptr);
    Stream::of(nullptr).drain();
    return result();
}
API cudaMemsetAsync(void* to, int value, size_t size, void* handle) {
    Stream::of(handle).run([=] { memset(to, value, size); });
    return result();
}
API cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// Streams and events

API cudaStreamCreate(void** handle) { *handle = Stream::create(); return 0; }
API cudaStreamCreateWithFlags(void** handle) { return cudaStreamCreate(handle); }
API cudaStreamCreateWithPriority(void** handle) { return cudaStreamCreate(handle); }
API cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0; *greatest = -3; return 0; }
API cudaStreamGetPriority(void*, int* priority) { *priority = 0; return 0; }
API cudaStreamQuery(void* handle) { return result(Stream::of(handle).idle() ? 0 : cudaErrorNotReady); }
API cudaStreamSynchronize(void* handle) { Stream::of(handle).drain(); return result(); }
API cudaLaunchHostFunc(void* handle, void (*call)(void*), void* data) {
    Stream::of(handle).push([=] { call(data); });
    return result();
}
API cudaEventCreate(Event** event) { *event = new Event; return 0; }
API cudaEventCreateWithFlags(Event** event) { return cudaEventCreate(event); }
API cudaEventDestroy(Event* event) { delete event; return 0; }
API cudaEventRecord(Event* event, void* handle) {
    if (captures_here) return result();
    Mark mark = std::make_shared<std::atomic<bool>>(false);
    Stream::of(handle).run([mark] { *mark = true; });
    std::lock_guard<std::mutex> held(event->lock);
    event->mark = mark;
    return result();
}
API cudaEventRecordWithFlags(Event* event, void* handle) { return cudaEventRecord(event, handle); }
API cudaEventQuery(Event* event) {
    counted_queries += gettid() == counted_thread;
    if (capturing && capture_mode == cudaStreamCaptureModeGlobal) capture_broken = true;
    Mark mark = event->get();
    return result(!mark || *mark ? 0 : cudaErrorNotReady);
}
API cudaEventSynchronize(Event* event) {
    if (Mark mark = event->get()) spin_until([&] { return *mark || sticky; });
    return result();
}
API cudaEventElapsedTime(float* milliseconds, Event*, Event*) { *milliseconds = 1; return result(); }
API cudaStreamWaitEvent(void* handle, Event* event) {
    Mark mark = event->get();
    if (mark && !*mark && !captures_here) Stream::of(handle).push([mark] { while (!*mark) usleep(300); });
    return result();
}

// Graphs. A capture takes all that its thread launches, and an event query by any thread breaks it.

API cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { std::swap(*mode, capture_mode); return 0; }
API cudaStreamBeginCapture() { capture_broken = false; capturing = new Graph; captures++; captures_here = true; return 0; }
API cudaStreamEndCapture(void*, Graph** graph) {
    *graph = capturing.exchange(nullptr);
    captures_here = false;
    return result(capture_broken ? cudaErrorStreamCaptureInvalidated : 0);
}
API cudaStreamIsCapturing(void*, int* status) { *status = captures_here; return 0; }
API cudaStreamGetCaptureInfo(void*, int* status, unsigned long long* id) {
    *status = captures_here;
    if (id) *id = captures;
    return 0;
}
API cudaStreamGetCaptureInfo_v2(void* handle, int* status, unsigned long long* id) { return cudaStreamGetCaptureInfo(handle, status, id); }
API cudaGraphGetNodes(Graph* graph, void*, size_t* count) { *count = graph->size(); return 0; }
API cudaGraphInstantiateWithFlags(Graph** ready, Graph* graph) { *ready = graph; return 0; }
API cudaGraphLaunch(Graph* graph, void* handle) {
    for (auto& launch : *graph) launch(Stream::of(handle));
    return result();
}

// Kernels

API __cudaRegisterFunction(void*, const void* function, char*, const char* name) {
    static const std::map<char, int> widths = {{'f', 4}, {'d', 8}, {'i', 4}, {'l', 8}, {'h', 1}, {'a', 1}, {'b', 1}};
    auto has = [name](const char* part) { return strstr(name, part); };
    auto is = [function](Kernel kernel) { state().kernels[function] = kernel; };
    if (has("11spin_kernelE")) is({Kernel::SLEEP, 0});
    if (has("8ReduceOpIl") && has("11sum_functorIlll")) is({Kernel::SUM, 8});
    if (has("8ReduceOpIl") && has("13MaxNanFunctorIl")) is({Kernel::MAX, 8});
    if (!has("vectorized_elementwise_kernel")) return 0;
    if (has("CUDAFunctorOnSelf_addIl")) is({Kernel::ADD, 8});
    if (const char* fill = has("11FillFunctorI"); fill && widths.count(fill[14])) is({Kernel::FILL, widths.at(fill[14])});
    return 0;
}
API __cudaPushCallConfiguration(dim3, dim3, size_t, void* handle) { configured_stream = handle; return 0; }
API __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** handle) { *handle = configured_stream; return 0; }
API __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return 0; }
API __cudaLaunchKernel(const void* f, dim3, dim3, void** args, size_t, void* handle) { return launch(f, args, handle); }
API cudaLaunchKernel(const void* f, dim3, dim3, void** args, size_t, void* handle) { return launch(f, args, handle); }
API cudaLaunchKernelExC(const cudaLaunchConfig_t* it, const void* f, void** args) { return launch(f, args, it->stream); }
API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { *blocks = 1; return 0; }
API cudaFuncGetAttributes(cudaFuncAttributes* it) {
    memset(it, 0, sizeof *it);
    it->maxThreadsPerBlock = 1024;
    it->ptxVersion = it->binaryVersion = 90;
    return 0;
}

// The driver. This library's soname is libcuda.so.1, so torch's dlopen finds it.

API simgpu_unsupported() { return 801; }
API cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
    void* found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void*)simgpu_unsupported;
    if (status) *status = 0;
    return 0;
}
API cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags, int* status) {
    return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}
API cuDevicePrimaryCtxGetState(int number, unsigned* flags, int* on) { *flags = 0; *on = active && number == device; return 0; }
API cuCtxGetCurrent(void** context) { *context = &device; return 0; }
API cuDeviceGetAttribute(int* value) { *value = 0; return 0; }
API cuGetErrorString(int, const char** text) { *text = "not simulated"; return 0; }

// cuBLAS

API cublasCreate_v2(void** handle) { *handle = &last_error; return 0; }
API cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) { *found = 1; return 0; }

#define NOTHING(name) API name() { return 0; }
NOTHING(cudaStreamDestroy) NOTHING(cudaGraphDestroy) NOTHING(cudaGraphExecDestroy) NOTHING(cudaFuncSetAttribute)
NOTHING(cudaUserObjectCreate) NOTHING(cudaGraphRetainUserObject) NOTHING(cudaUserObjectRelease)
NOTHING(cudaHostRegister) NOTHING(cudaHostUnregister) NOTHING(cudaProfilerStart) NOTHING(cudaProfilerStop)
NOTHING(cublasDestroy_v2) NOTHING(cublasSetStream_v2) NOTHING(cublasSetWorkspace_v2) NOTHING(cublasSetMathMode)
NOTHING(cublasGetMathMode) NOTHING(cublasSetPointerMode_v2) NOTHING(cublasGetPointerMode_v2) NOTHING(cublasLtMatmul)
NOTHING(cublasSgemm_v2) NOTHING(cublasSgemv_v2) NOTHING(cublasSdot_v2) NOTHING(cublasSgemmStridedBatched)
NOTHING(cublasDgemm_v2) NOTHING(cublasDgemv_v2) NOTHING(cublasDdot_v2) NOTHING(cublasDgemmStridedBatched)
NOTHING(cublasSgemmEx) NOTHING(cublasGemmEx) NOTHING(cublasGemmStridedBatchedEx) NOTHING(cublasDotEx)

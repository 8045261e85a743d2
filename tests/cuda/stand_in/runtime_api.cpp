// The CUDA runtime, as far as LibTorch uses it. A function that is missing here is the real
// runtime's, which finds no driver that it can use and returns an error.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <unordered_map>
#include <utility>

#include "tests/cuda/stand_in/calls.h"
#include "tests/cuda/stand_in/driver_api.h"
#include "tests/cuda/stand_in/gpus.h"
#include "tests/cuda/stand_in/launches.h"
#include "tests/cuda/stand_in/streams.h"

using namespace switchyard::stand_in;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

template <typename Body>
cudaError_t runtime_call(const char* function, const Body& body) {
  const cudaError_t status = serve(function, cudaErrorInvalidValue, body);
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

// LibTorch's kernels, by the address of the host function that launches each.
struct Registered {
  std::unordered_map<const void*, Kernel> kernels;
};

Kernel& registered_kernel(const void* function) {
  const auto found = the<Registered>().kernels.find(function);
  demand(found != the<Registered>().kernels.end(), "no kernel is registered at {}", function);
  return found->second;
}

// What stands between <<< and >>>, on its way to the launch.
thread_local cudaLaunchConfig_t pushed_configuration;

void queue_copy(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (size == 0) return;
  const bool to_gpu = gpu_holding(to).has_value();
  const bool from_gpu = gpu_holding(from).has_value();
  const cudaMemcpyKind actual = !from_gpu ? cudaMemcpyHostToDevice
                                : to_gpu  ? cudaMemcpyDeviceToDevice
                                          : cudaMemcpyDeviceToHost;
  demand((to_gpu || from_gpu) && (kind == actual || kind == cudaMemcpyDefault),
         "the addresses do not suit the direction");
  Accesses accesses;
  if (from_gpu) accesses.reads.emplace_back(from, size);
  if (to_gpu) accesses.writes.emplace_back(to, size);
  using enum Copy::Kind;
  the<Journal>().copies.push_back(
      {.kind = !from_gpu ? kToDevice : (to_gpu ? kOnDevice : kToHost),
       .bytes = static_cast<int64_t>(size),
       .is_pageable = to_gpu != from_gpu && !is_pinned(to_gpu ? from : to),
       .place = queue_work(stream, runtime_gpu(), accesses)});
  if (!to_gpu) read_from_device({static_cast<std::byte*>(to), size});
}

}  // namespace

extern "C" {

// Errors, versions and devices.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  return runtime_call(__func__, [&] { *version = CUDART_VERSION; });
}
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = driver_entry_point(name);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&] { *count = kGpus; });
}

cudaError_t cudaGetDevice(int* gpu) {
  return runtime_call(__func__, [&] { *gpu = std::max(context_of_thread(), 0); });
}

cudaError_t cudaSetDevice(int gpu) {
  return runtime_call(__func__, [&] { enter_context(gpu); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return runtime_call(__func__, [&] { *properties = properties_of(gpu); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  return runtime_call(__func__, [&] { *value = attribute_of(gpu, attribute); });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [] { wait_on_host("cudaDeviceSynchronize"); });
}

// Memory.

cudaError_t cudaMalloc(void** start, size_t size) {
  return runtime_call(__func__, [&] {
    *start = allocate_on_gpu(runtime_gpu(), size);
    return *start != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaFree(void* start) {
  return runtime_call(__func__, [&] {
    runtime_gpu();  // Freeing null is the customary way to get a context.
    if (start == nullptr) return;
    wait_on_host("cudaFree");
    free_on_gpu(start);
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call(__func__, [&] {
    *free = free_capacity(runtime_gpu());
    *total = kMemoryBytes;
  });
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  constexpr size_t kPage = 4096;
  return runtime_call(__func__, [&] {
    runtime_gpu();
    if (posix_memalign(start, kPage, size) != 0) return cudaErrorMemoryAllocation;
    pin({*start, size});
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* start) {
  return runtime_call(__func__, [&] {
    wait_on_host("cudaFreeHost");
    unpin(start);
    std::free(start);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return runtime_call(__func__, [&] {
    const std::optional<int> gpu = gpu_holding(address);
    const auto on_host = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    *attributes = {.type = gpu ? cudaMemoryTypeDevice : on_host, .device = gpu.value_or(0)};
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call(__func__, [&] { queue_copy(to, from, size, kind, stream); });
}

cudaError_t cudaMemsetAsync(void* start, int, size_t size, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const Place place = queue_work(stream, runtime_gpu(), {.writes = {{start, size}}});
    the<Journal>().copies.push_back(
        {Copy::Kind::kMemset, static_cast<int64_t>(size), false, place});
  });
}

// Streams and events. No stream is ever being captured into a graph.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return runtime_call(__func__, [&] { *stream = create_stream(runtime_gpu(), priority); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&] { destroy_stream(stream); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call(__func__, [&] { check_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&] { wait_on_host("cudaStreamSynchronize", stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return runtime_call(__func__, [&] { make_stream_wait(stream, event); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaStreamQuery(stream);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call(__func__, [&] {
    *event = create_event(runtime_gpu(), (flags & cudaEventDisableTiming) == 0);
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&] { destroy_event(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&] { record_event(event, stream, runtime_gpu()); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__,
                      [&] { return has_happened(event) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, [&] { wait_on_host("cudaEventSynchronize", event); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, [&] {
    check_timed(start);
    check_timed(end);
    *milliseconds = 0;
  });
}

// Kernels. The code that nvcc generates calls the functions whose names begin with underscores.

void** __cudaRegisterFatBinary(void*) { return &the<void*>(); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  runtime_call(__func__, [&] { the<Registered>().kernels[function].name = name; });
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pushed_configuration.gridDim;
  *block = pushed_configuration.blockDim;
  *shared = pushed_configuration.dynamicSmemBytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  const cudaLaunchConfig_t configuration{grid, block, shared, stream};
  return cudaLaunchKernelExC(&configuration, kernel, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function,
                                void** arguments) {
  return runtime_call("cudaLaunchKernel", [&] {
    Geometry geometry{how->gridDim, how->blockDim, how->dynamicSmemBytes};
    for (const auto& [id, padding, value] : std::span(how->attrs, how->numAttrs)) {
      if (id == cudaLaunchAttributeClusterDimension)
        geometry.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    }
    launch(registered_kernel(function), geometry, arguments, how->stream, runtime_gpu());
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return runtime_call(__func__, [&] {
    Kernel& kernel = registered_kernel(function);
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) allow_shared_bytes(kernel, value);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return runtime_call(__func__, [&] {
    const Kernel& kernel = registered_kernel(function);
    *attributes = {.maxThreadsPerBlock = static_cast<int>(kernel.max_threads),
                   .numRegs = 32,
                   .ptxVersion = 90,
                   .binaryVersion = 90,
                   .maxDynamicSharedSizeBytes = static_cast<int>(kernel.max_shared_bytes)};
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return runtime_call(__func__, [&] { *blocks = blocks_per_multiprocessor(threads, shared); });
}

}  // extern "C"

#include "tests/cuda/stand_in/gpus.h"

#include <cuda.h>

#include "tests/cuda/stand_in/calls.h"

namespace switchyard::stand_in {
namespace {

struct Contexts {
  std::set<int> gpus;
};

thread_local int current_context = kNoContext;

void check_ordinal(int gpu) { demand(gpu >= 0 && gpu < kGpus, "there is no GPU {}", gpu); }

}  // namespace

cudaDeviceProp properties_of(int gpu) {
  check_ordinal(gpu);
  cudaDeviceProp h100{.name = "NVIDIA H100 80GB HBM3",
                      .totalGlobalMem = kMemoryBytes,
                      .sharedMemPerBlock = 48 << 10,
                      .regsPerBlock = 65536,
                      .warpSize = 32,
                      .maxThreadsPerBlock = 1024,
                      .maxThreadsDim = {1024, 1024, 64},
                      .maxGridSize = {INT32_MAX, 65535, 65535},
                      .major = 9,
                      .minor = 0,
                      .multiProcessorCount = kMultiprocessors,
                      .pciBusID = gpu,
                      .unifiedAddressing = 1,
                      .l2CacheSize = 50 << 20,
                      .maxThreadsPerMultiProcessor = 2048,
                      .sharedMemPerMultiprocessor = 228 << 10,
                      .regsPerMultiprocessor = 65536,
                      .sharedMemPerBlockOptin = 227 << 10,
                      .maxBlocksPerMultiProcessor = 32};
  h100.uuid.bytes[0] = static_cast<char>(gpu + 1);
  return h100;
}

int attribute_of(int gpu, int attribute) {
  const cudaDeviceProp h100 = properties_of(gpu);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return h100.major;
    case cudaDevAttrComputeCapabilityMinor:
      return h100.minor;
    case cudaDevAttrMultiProcessorCount:
      return h100.multiProcessorCount;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case cudaDevAttrWarpSize:
      return h100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock:
      return h100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return h100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX:
      return h100.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return static_cast<int>(h100.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return static_cast<int>(h100.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return static_cast<int>(h100.sharedMemPerMultiprocessor);
    default:
      throw Refusal(fmt::format("the stand-in does not know attribute {}", attribute));
  }
}

int context_of_thread() { return current_context; }

void open_gpu(int gpu) {
  check_ordinal(gpu);
  the<Contexts>().gpus.insert(gpu);
}

bool is_open(int gpu) { return the<Contexts>().gpus.contains(gpu); }

void enter_context(int gpu) {
  open_gpu(gpu);
  current_context = gpu;
}

int runtime_gpu() {
  if (current_context == kNoContext) enter_context(0);
  return current_context;
}

int driver_gpu() {
  demand(current_context != kNoContext, "this thread has no context");
  return current_context;
}

std::set<int> opened_gpus() {
  const std::scoped_lock lock(the<std::mutex>());
  return the<Contexts>().gpus;
}

}  // namespace switchyard::stand_in

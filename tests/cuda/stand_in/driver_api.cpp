// The CUDA driver: what Switchyard's launch code, the allocator's expandable segments and CUTLASS
// use.
#include "tests/cuda/stand_in/driver_api.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda/stand_in/calls.h"
#include "tests/cuda/stand_in/cubin.h"
#include "tests/cuda/stand_in/gpus.h"
#include "tests/cuda/stand_in/memory.h"

using namespace switchyard::stand_in;

namespace {

constexpr size_t kGranularity = 2 << 20;  // Of virtual memory.

template <typename Body>
CUresult driver_call(const char* function, const Body& body) {
  return serve(function, CUDA_ERROR_INVALID_VALUE, body);
}

struct LoadedKernel {
  static constexpr const char* kName = "function";
  Kernel kernel;
  int gpu;
};

struct LoadedModule {
  static constexpr const char* kName = "module";
  std::map<std::string, CUfunction> functions;
};

struct PhysicalMemory {
  static constexpr const char* kName = "allocation";
  int gpu;
  size_t size;
};

using Functions = Handles<CUfunction, LoadedKernel>;
using Modules = Handles<CUmodule, LoadedModule>;
using Allocations = Handles<CUmemGenericAllocationHandle, PhysicalMemory>;

// A GPU's one context has its ordinal plus one for a handle, so that null means none.
CUcontext context_handle(int gpu) { return std::bit_cast<CUcontext>(intptr_t{gpu} + 1); }

Bytes granules(CUdeviceptr start, size_t size) {
  demand(size > 0 && size % kGranularity == 0, "{} is not a multiple of the granularity", size);
  return {std::bit_cast<void*>(start), size};
}

size_t element_bytes(CUtensorMapDataType dtype) {
  switch (dtype) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 4;
    default:
      throw Refusal("the stand-in does not know this dtype");
  }
}

CUresult missing_function() {
  return driver_call("a function of the driver", [] { throw Refusal("the stand-in lacks it"); });
}

}  // namespace

void* switchyard::stand_in::driver_entry_point(const char* name) {
  void* function = dlsym(RTLD_DEFAULT, name);
  return function != nullptr ? function : reinterpret_cast<void*>(&missing_function);
}

extern "C" {

// Devices and contexts.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

// NVRTC asks for the private interface to the driver's cache, and does without.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return driver_call(__func__, [&] { *count = kGpus; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_call(__func__, [&] { *device = properties_of(ordinal).pciBusID; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice gpu) {
  return driver_call(__func__, [&] { std::strncpy(name, properties_of(gpu).name, size); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice gpu) {
  return driver_call(__func__, [&] { *uuid = properties_of(gpu).uuid; });
}

CUresult cuDeviceTotalMem(size_t* size, CUdevice gpu) {
  return driver_call(__func__, [&] { *size = properties_of(gpu).totalGlobalMem; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice gpu) {
  return driver_call(__func__, [&] { *value = attribute_of(gpu, attribute); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* is_active) {
  return driver_call(__func__, [&] {
    *flags = 0;
    *is_active = is_open(gpu);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  return driver_call(__func__, [&] {
    open_gpu(gpu);
    *context = context_handle(gpu);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call(__func__, [&] { *context = context_handle(context_of_thread()); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call(
      __func__, [&] { enter_context(static_cast<int>(std::bit_cast<intptr_t>(context) - 1)); });
}

// Kernels that are compiled at run time.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return driver_call(__func__, [&] {
    LoadedModule loaded;
    for (const Kernel& kernel : kernels_in_cubin(image))
      loaded.functions[kernel.name] = the<Functions>().add({kernel, driver_gpu()});
    *module = the<Modules>().add(std::move(loaded));
    ++the<Journal>().modules_loaded;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return driver_call(__func__, [&] {
    const auto& functions = the<Modules>()[module].functions;
    demand(functions.contains(name), "the cubin has no kernel {}", name);
    *function = functions.at(name);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void**) {
  return driver_call(__func__, [&] {
    const auto& [kernel, gpu] = the<Functions>()[function];
    demand(gpu == driver_gpu(), "{} was loaded on another GPU", kernel.name);
    launch(kernel, {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared}, arguments,
           stream, gpu);
  });
}

// Virtual memory.

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return driver_call(__func__, [&] { *size = kGranularity; });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  return driver_call(__func__, [&] {
    *start = std::bit_cast<CUdeviceptr>(reserve_addresses(granules(0, size).size));
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  return driver_call(__func__, [&] { release_addresses(std::bit_cast<void*>(start)); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  return driver_call(__func__, [&] {
    const int gpu = properties->location.id;
    if (!take_capacity(gpu, granules(0, size).size)) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = the<Allocations>().add({gpu, size});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return driver_call(__func__, [&] {
    const auto [gpu, size] = the<Allocations>()[handle];
    return_capacity(gpu, size);
    the<Allocations>().remove(handle);
  });
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  return driver_call(__func__, [&] {
    const PhysicalMemory& memory = the<Allocations>()[handle];
    demand(offset == 0 && size == memory.size, "an allocation must be mapped whole");
    map_memory(granules(start, size), memory.gpu);
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t) {
  return driver_call(__func__,
                     [&] { check_allocated(granules(start, size), access->location.id); });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return driver_call(__func__, [&] { unmap_memory(granules(start, size)); });
}

// The descriptors with which CUTLASS's kernels for sm_90 move their tiles.

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank,
                                void* start, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  return driver_call(__func__, [&] {
    demand(rank >= 1 && rank <= 5, "the rank is {}", rank);
    demand(Bytes(start, 0).first % 16 == 0, "the address is not aligned to 16 bytes");
    demand(box[0] * element_bytes(dtype) % 16 == 0, "a tile's rows are not of 16-byte parts");
    for (size_t axis = 0; axis < rank; ++axis) {
      demand(sizes[axis] >= 1 && sizes[axis] <= cuuint64_t{1} << 32, "a size is {}", sizes[axis]);
      demand(box[axis] >= 1 && box[axis] <= 256, "a tile's side is {}", box[axis]);
      if (axis > 0) demand(strides[axis - 1] % 16 == 0, "a stride is {} bytes", strides[axis - 1]);
    }
    *map = {};
  });
}

}  // extern "C"

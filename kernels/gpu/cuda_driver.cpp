#include "kernels/gpu/cuda_driver.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/error.h"
#include "base/storage/build_cache.h"
#include "kernels/gpu/nvrtc.h"

#ifdef SWITCHYARD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#endif

namespace switchyard::kernels {
namespace {

// Null without a driver.
template <typename Function>
Function* in_driver(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
}

constexpr int kNoDevice = 100;

// cuInit's status.
int start_driver() {
  const auto start = in_driver<int(unsigned)>("cuInit");
  return start ? start(0) : kNoDevice;
}

const char* explain(int status) {
  const char* cause = nullptr;
  if (const auto describe = in_driver<int(int, const char**)>("cuGetErrorString"))
    describe(status, &cause);
  return cause ? cause : "unknown";
}

}  // namespace

int count_cuda_cards() {
  const auto get_count = in_driver<int(int*)>("cuDeviceGetCount");
  int count = 0;
  return start_driver() == 0 && get_count && get_count(&count) == 0 ? count : 0;
}

std::string driver_fault() {
  constexpr int kStubLibrary = 34;
  const int status = start_driver();
  if (status == 0 || status == kStubLibrary || status == kNoDevice) return "";
  return fmt::format("NVIDIA's driver does not start (error {}: {})", status, explain(status));
}

#ifndef SWITCHYARD_WITH_CUDA

bool built_with_cuda() { return false; }

std::string why_no_cuda() { return "this build has no CUDA; make one with `./run build --cuda`"; }

Gpu& cuda_gpu(int) { TORCH_CHECK(false, why_no_cuda()); }

#else

namespace {

void check(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* cause = explain(status);
  TORCH_CHECK_WITH(OutOfMemoryError, status != CUDA_ERROR_OUT_OF_MEMORY, function, ": ", cause);
  TORCH_CHECK(false, function, ": ", cause);
}

// cuda.h renames some functions to their current versions, so the name is expanded before it is
// quoted.
#define CALL_DRIVER(name, ...)                                                 \
  do {                                                                         \
    static auto* const entry = in_driver<decltype(name)>(C10_STRINGIZE(name)); \
    TORCH_CHECK(entry != nullptr, "the NVIDIA driver lacks " #name);           \
    check(entry(__VA_ARGS__), #name);                                          \
  } while (false)

CUdevice handle_of(int index) {
  CUdevice device = 0;
  CALL_DRIVER(cuInit, 0);
  CALL_DRIVER(cuDeviceGet, &device, index);
  return device;
}

Gpu::Info describe(CUdevice device) {
  std::array<char, 256> name{};
  CUuuid uuid{};
  size_t bytes = 0;
  int major = 0;
  int minor = 0;
  CALL_DRIVER(cuDeviceGetName, name.data(), name.size() - 1, device);
  CALL_DRIVER(cuDeviceGetUuid_v2, &uuid, device);  // It tells the parts of a split card apart.
  CALL_DRIVER(cuDeviceTotalMem, &bytes, device);
  CALL_DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  CALL_DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return {name.data(),
          fmt::format("{:02x}", fmt::join(std::bit_cast<std::array<uint8_t, 16> >(uuid), "")),
          10 * major + minor, static_cast<int64_t>(bytes)};
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index)
      : Gpu(describe(handle_of(index))), index_(static_cast<c10::DeviceIndex>(index)) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    // Otherwise cuBLAS may add up the parts of a long matmul in 16 bits.
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
  }

  // Modules are never unloaded: that would wait for the device, and kernels may still be queued.
  GpuModule load(const std::string& source) override {
    const std::scoped_lock lock(mutex_);
    CUmodule& module = modules_[source];
    if (module == nullptr) {
      const std::string cubin = compile_cubin(std::string(gpu_prelude()) + source, info.capability);
      const c10::cuda::CUDAGuard on_this_card(index_);
      enter_context();
      CALL_DRIVER(cuModuleLoadData, &module, cubin.data());
    }
    return [this, module = module](const std::string& name) -> GpuFunction {
      const c10::cuda::CUDAGuard on_this_card(index_);
      enter_context();
      CUfunction function = nullptr;
      CALL_DRIVER(cuModuleGetFunction, &function, module, name.c_str());
      return std::bind_front(&CudaGpu::launch, this, function);
    };
  }

  int64_t peak_bytes() const override {
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(index_);
    return stats.reserved_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)]
        .peak;
  }

 private:
  // A thread that has made no call to the CUDA runtime, as one of autograd's, has no context yet.
  void enter_context() const {
    CUcontext context = nullptr;
    CALL_DRIVER(cuCtxGetCurrent, &context);
    if (context != nullptr) return;
    CALL_DRIVER(cuDevicePrimaryCtxRetain, &context, handle_of(index_));
    CALL_DRIVER(cuCtxSetCurrent, context);
  }

  void launch(CUfunction function, int64_t blocks, void** arguments) const {
    TORCH_CHECK(blocks <= INT32_MAX, "a kernel cannot have ", blocks, " blocks");
    const c10::cuda::CUDAGuard on_this_card(index_);
    enter_context();
    CALL_DRIVER(cuLaunchKernel, function, blocks, 1, 1, kBlockThreads, 1, 1, 0,
                c10::cuda::getCurrentCUDAStream(index_).stream(), arguments, nullptr);
  }

  c10::DeviceIndex index_;
  std::mutex mutex_;
  std::map<std::string, CUmodule> modules_;
};

}  // namespace

bool built_with_cuda() { return true; }

std::string why_no_cuda() {
  if (std::string fault = driver_fault(); !fault.empty()) return fault;
  if (count_cuda_cards() == 0)
    return "no NVIDIA GPU is visible; see what nvidia-smi and CUDA_VISIBLE_DEVICES say";
  try {
    c10::cuda::device_count_ensure_non_zero();  // The driver may be too old for this LibTorch.
  } catch (const c10::Error& error) {
    return first_line(error);
  }
  return why_no_nvrtc();
}

Gpu& cuda_gpu(int index) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, CudaGpu>;  // Kernels may be launched until the very end.
  if (index < 0) index = static_cast<uint8_t>(c10::cuda::current_device());
  const std::scoped_lock lock(mutex);
  return gpus.try_emplace(index, index).first->second;
}

#endif

}  // namespace switchyard::kernels

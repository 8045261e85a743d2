#include "kernels/gpu/gpu.h"

#include <fmt/format.h>

#include <atomic>

#include "base/memory_limit.h"
#include "kernels/gpu/cuda_driver.h"

namespace switchyard::kernels {
namespace {

std::array<std::atomic<Gpu*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> stand_ins;

}  // namespace

Gpu* find_gpu(at::Device device) {
  if (device.is_cuda()) return &cuda_gpu(device.index());
  return stand_ins.at(static_cast<size_t>(device.type()));
}

int64_t memory_per_rank(at::Device device, int64_t ranks_here) {
  const Gpu* gpu = find_gpu(device);
  return gpu ? gpu->info.memory_bytes : memory_limit() / ranks_here;
}

void set_gpu(at::DeviceType type, Gpu* gpu) { stand_ins.at(static_cast<size_t>(type)) = gpu; }

const void* GpuKernel::lower(const at::Tensor& tensor, at::Device device) const {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.device() == device, name_, " runs on ", device, " but was given a tensor on ",
              tensor.device());
  return tensor.const_data_ptr();
}

const GpuFunction& GpuKernel::function_for(const at::Tensor& like) {
  Gpu* gpu = find_gpu(like.device());
  const std::scoped_lock lock(mutex_);
  GpuFunction& function = functions_[{gpu, like.scalar_type()}];
  if (!function) {
    function = gpu->load(fmt::format("using Stored = {};\nnamespace kernels {{{}}}\n",
                                     c10::toString(like.scalar_type()), source_))(name_);
  }
  return function;
}

bool suits_gpu_kernels(const at::Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  return (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf) &&
         find_gpu(x.device()) != nullptr;
}

bool is_aligned(const at::Tensor& x) {
  const auto fits = [&](int64_t stride) {
    return stride == 1 || (stride > 0 && stride * x.element_size() % 16 == 0);
  };
  return reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0 &&
         std::ranges::all_of(x.strides(), fits);
}

}  // namespace switchyard::kernels

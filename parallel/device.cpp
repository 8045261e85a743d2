#include "parallel/device.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "kernels/gpu/cuda_driver.h"
#include "parallel/gpu_models.h"

namespace switchyard::parallel {

at::Device choose_device(DeviceChoice choice, std::string_view key, int64_t local_rank) {
  if (choice == DeviceChoice::kCpu) return at::kCPU;
  const int cards = kernels::count_cuda_cards();
  const std::string obstacle = kernels::why_no_cuda();
  if (obstacle.empty()) {
    prefer_expandable_segments();
    // A scheduler may show each rank nothing but its own card.
    const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(local_rank % cards));
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
    return device;
  }
  require(choice == DeviceChoice::kAuto, "{} is cuda, but {}", key, obstacle);
  const std::string trouble = cards > 0 ? fmt::format("this machine has {} GPU{}, but {}", cards,
                                                      cards == 1 ? "" : "s", obstacle)
                                        : kernels::driver_fault();
  if (!trouble.empty())
    log::warn("COMPUTING ON THE CPU: {}. Set {} to cpu if that is meant.", trouble, key);
  return at::kCPU;
}

at::Device open_device(DeviceChoice choice, World& world, std::string_view key) {
  at::Device device = at::kCPU;
  world.together([&] { device = choose_device(choice, key, world.local_rank()); });
  const kernels::Gpu* gpu = kernels::find_gpu(device);
  const at::Tensor cards = world.all().all_gather(
      at::full({1}, gpu ? static_cast<int64_t>(hash_bytes(gpu->info.uuid) | 1) : 0, at::kLong));
  std::map<int64_t, int64_t> owners;
  for (int64_t rank = 0; rank < world.size(); ++rank) {
    const auto card = cards[rank].item<int64_t>();
    const auto [owner, is_first] = owners.emplace(card, rank);
    if (owners.size() > 1 && owners.contains(0)) {
      throw JobError(
          fmt::format("rank {} has no GPU, but others have; give it one, or set {} to cpu",
                      owners[0], key),
          kBadInputStatus);
    }
    if (card != 0 && !is_first) {
      throw JobError(
          fmt::format("ranks {} and {} would share a GPU, which NCCL refuses; start one rank "
                      "per GPU, or set {} to cpu",
                      owner->second, rank, key),
          kBadInputStatus);
    }
  }
  world.use_device(device);
  return device;
}

at::ScalarType choose_dtype(at::ScalarType choice, at::Device device) {
  const kernels::Gpu* gpu = kernels::find_gpu(device);
  return choose_dtype(choice, gpu != nullptr && gpu->info.capability >= 80);
}

at::ScalarType choose_dtype(at::ScalarType choice, bool has_bfloat16_units) {
  if (choice != kAutoDtype) return choice;
  return has_bfloat16_units ? at::kBFloat16 : at::kFloat;
}

void prefer_expandable_segments() {
  // Of two values for one key, the later counts.
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True," +
                                              c10::CachingAllocator::getAllocatorSettings());
}

std::optional<double> known_peak_flops(const std::string& card, at::ScalarType dtype) {
  const GpuModel* model = find_gpu_model(card);
  return model ? std::optional(model->peak_flops(dtype)) : std::nullopt;
}

}  // namespace switchyard::parallel

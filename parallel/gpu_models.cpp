#include "parallel/gpu_models.h"

#include <algorithm>

#include "base/text.h"

namespace switchyard::parallel {
namespace {

// A name means the first of these that it contains as whole words.
constexpr GpuModel kGpuModels[] = {
    {"h100-pcie", 756, 51, 79, 64}, {"h100-nvl", 835, 60, 93, 64}, {"h100", 989, 67, 79, 450},
    {"h800-pcie", 756, 51, 79, 64}, {"h800", 989, 67, 79, 200},    {"h200-nvl", 835, 60, 139, 64},
    {"h200", 989, 67, 139, 450},    {"gh200", 989, 67, 94, 450},   {"b200", 2250, 75, 178, 900},
    {"gb200", 2500, 80, 184, 900},  {"a100", 312, 19.5, 79, 300},  {"a800", 312, 19.5, 79, 200},
    {"a10", 125, 31.2, 22, 32},     {"l40s", 362, 91.6, 44, 32},   {"l4", 121, 30.3, 22, 32}};

}  // namespace

const GpuModel* find_gpu_model(const std::string& name) {
  std::string words = "-" + lower_case(name) + "-";
  std::ranges::replace(words, ' ', '-');
  const auto has = [&](std::string_view part) {
    return words.find("-" + std::string(part) + "-") != std::string::npos;
  };
  if (has("mig")) return nullptr;  // It is only a part of the GPU.
  const GpuModel* found = std::ranges::find_if(kGpuModels, has, &GpuModel::name);
  return found == std::end(kGpuModels) ? nullptr : found;
}

std::vector<std::string_view> gpu_model_names() {
  std::vector<std::string_view> names;
  for (const GpuModel& model : kGpuModels) names.push_back(model.name);
  std::ranges::sort(names);
  return names;
}

}  // namespace switchyard::parallel

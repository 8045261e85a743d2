#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace switchyard::models {

// The settings of low-rank adaptation, under peft's names.
struct LoraConfig {
  static constexpr const char* kAllLinear = "all-linear";
  static constexpr int64_t kLargestRank = 4096;

  int64_t r = 0;
  std::optional<double> alpha;
  std::vector<std::string> target_modules{kAllLinear};
  std::vector<std::string> modules_to_save;
  bool use_rslora = false;

  bool is_on() const { return r > 0; }
  double scale() const {
    const auto rank = static_cast<double>(r);
    return alpha.value_or(rank) / (use_rslora ? std::sqrt(rank) : rank);
  }
};

}  // namespace switchyard::models

// The whole of AutoRound: from a float model and some text to a quantised one and its report.
#pragma once

#include "parallel/world.h"
#include "quantize/calibration.h"
#include "quantize/layout.h"

namespace switchyard::quantize {

// A float model whose weights stay on disk.
struct Subject {
  // `key` names the option that gave it.
  static Subject from_folder(const fs::path& folder, std::string_view key);

  models::ModelConfig config;
  models::Companions companions;
  WeightReader floats;
  at::ScalarType dtype;
  uint64_t fingerprint;
  std::optional<Layout> layout;  // If choose_layout() has been asked already.
};

// All that a result depends on: the `settings` of quantize.json.
Json describe(uint64_t model_fingerprint, const Plan& plan, const Calibration& calibration);

struct Destination {
  fs::path folder;  // A result that it holds is replaced only once all has gone well.
  std::string key;
  bool overwrites = false;  // An unfinished result of other settings.
};

// All ranks call it. As many as divide the batch and can see the first one's folder take part, and
// those call `open`. The first rank gets what it wrote to quantize.json.
Json run_autoround(const std::function<Subject()>& open, const Calibration& calibration,
                   const Plan& plan, const Destination& destination, at::Device device,
                   const parallel::World& world);

// That report's perplexities and divergences, as a table.
std::string summarize(const Json& report);

}  // namespace switchyard::quantize

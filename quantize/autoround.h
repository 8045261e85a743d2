// The whole of AutoRound: from a float model and some text to a quantised one and its report.
#pragma once

#include "parallel/world.h"
#include "quantize/calibration.h"
#include "quantize/scheme_assignment.h"

namespace switchyard::quantize {

// A float model whose weights stay on disk.
struct FloatModel {
  // `key` names the option that gave it.
  static FloatModel from_folder(const fs::path& folder, std::string_view key);

  models::ModelConfig config;
  models::TokenizerFiles tokenizer_files;
  WeightReader floats;
  at::ScalarType dtype;
  uint64_t fingerprint;
  models::Carried carried;
  std::optional<Layout> layout;  // If choose_layout() has been asked already.
};

// All that a result depends on: the `settings` of quantize.json.
Json describe(uint64_t model_fingerprint, const Plan& plan);
Json describe(uint64_t model_fingerprint, const Plan& plan, const Calibration& calibration);

struct Destination {
  fs::path folder;
  std::string key;
  // Whether an unfinished result of other settings may be dropped, and the files of a finished one
  // replaced, once all has gone well.
  bool overwrites = false;
};

// All ranks call it. As many as divide the batch and can see the first one's folder take part, and
// those call `open`. The first rank gets the quantize.json of the first format.
Json run_autoround(const std::function<FloatModel()>& open, const Calibration& calibration,
                   const Plan& plan, const Destination& destination, at::Device device,
                   const parallel::World& world);

// That report's perplexities and divergences as a table, and the size of its files.
std::string summarize(const Json& report);

}  // namespace switchyard::quantize

#pragma once

#include "quantize/tuning/partial_model.h"

namespace switchyard::quantize {

// Watches the inputs of a model's linear layers, through hooks, which compiled regions keep.
class InputStatistics {
 public:
  // `model` must not be run after this dies.
  InputStatistics(models::LanguageModel& model, bool finds_ranges);
  InputStatistics(const InputStatistics&) = delete;
  InputStatistics& operator=(const InputStatistics&) = delete;
  ~InputStatistics() = default;

  // By parameter.
  struct Gathered {
    NamedTensors
        importance;       // Each input's sum of squares: [K], or [E, K] for this rank's experts.
    NamedTensors ranges;  // The largest magnitude, if it is wanted.
  };
  void start() { is_watching_ = true; }
  // Stops watching, and returns what all of `ranks` saw since start().
  Gathered take(const parallel::Group& ranks, bool shares_experts);

 private:
  void observe(const std::string& parameter, const Tensors& inputs);

  bool finds_ranges_;
  bool is_watching_ = false;
  Gathered gathered_;
};

}  // namespace switchyard::quantize

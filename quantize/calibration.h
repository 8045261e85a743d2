#pragma once

#include "data/corpus.h"
#include "quantize/settings.h"

namespace switchyard::quantize {

// The sequences to tune on, and others to measure on.
struct Calibration {
  // Draws both from `source`, unless `held_out` is given. A short source gives fewer sequences.
  // Its records are taken as running text, since padding would mislead the tuning.
  Calibration(const Plan& plan, const data::Corpus& source,
              const std::optional<data::Corpus>& held_out = {});

  // From all of `tuning` that is not measured on, in passes.
  std::vector<int64_t> fresh_windows(int64_t count, int64_t seed) const;

  data::Corpus tuning;
  data::Corpus measuring;
  int64_t batch_size;
  std::vector<int64_t> tuning_windows;  // Whole batches.
  std::vector<int64_t> measuring_windows;
  bool measures_elsewhere;
  int64_t model_iters;
};

}  // namespace switchyard::quantize

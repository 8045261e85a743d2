#pragma once

#include "data/corpus.h"
#include "quantize/settings.h"

namespace switchyard::quantize {

// Three sets of sequences: to tune on, to judge each part's candidates on, and to measure the
// finished model on. The last two avoid text that the first holds too, as copied records do.
struct Calibration {
  // Draws all from `source`, but measures on `held_out` if that is given. A short source gives
  // fewer sequences. Its records are taken as running text, since padding would mislead the tuning.
  Calibration(const Plan& plan, const data::Corpus& source,
              const std::optional<data::Corpus>& held_out = {});

  // From all of `tuning` that is neither judged nor measured on, in passes.
  std::vector<int64_t> fresh_windows(int64_t count, int64_t seed) const;

  data::Corpus tuning;
  data::Corpus measuring;
  int64_t nsamples;  // How many of the tuning windows differ.
  int64_t batch_size;
  std::vector<int64_t> tuning_windows;   // Whole batches. The first ones fill up the last.
  std::vector<int64_t> judging_windows;  // One batch of `tuning`, filled up likewise.
  std::vector<int64_t> measuring_windows;
  bool measures_elsewhere;
  bool measures_unseen_text;  // False if the data holds nothing but copies of what is tuned on.
  int64_t model_iters;
};

}  // namespace switchyard::quantize

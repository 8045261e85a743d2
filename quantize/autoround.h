// The whole of AutoRound: from a float folder and some text to a quantised folder and its report.
#pragma once

#include "models/folder.h"
#include "quantize/settings.h"

namespace switchyard::quantize {

// The sequences to tune on, and others to measure on.
struct Calibration {
  // Draws both from `source`, unless `held_out` is given. A short source gives fewer sequences.
  // Its records are taken as running text, since padding would mislead the tuning.
  Calibration(const Plan& plan, const data::Corpus& source,
              const std::optional<data::Corpus>& held_out = {});

  data::Corpus tuning;
  data::Corpus measuring;
  std::vector<int64_t> tuning_windows;
  std::vector<int64_t> measuring_windows;
};

// All that a result depends on: the `settings` of quantize.json.
Json describe(uint64_t model_fingerprint, const Plan& plan, const Calibration& calibration);

// Rejects a plan that does not suit this model. It needs no weights, so a job can ask before it
// trains.
void check_plan(const Plan& plan, const models::ModelConfig& config);

// Returns what it wrote to quantize.json. `output_dir` changes only once all has gone well.
Json run_autoround(models::LoadedModel& source, const Calibration& calibration, const Plan& plan,
                   const fs::path& output_dir);

// That report's perplexities and divergences, as a table.
std::string summarize(const Json& report);

}  // namespace switchyard::quantize

#pragma once

#include "trainer/run_folder.h"
#include "trainer/trainer.h"

namespace switchyard::trainer {

// The log lines, metrics.jsonl and validation.jsonl. Every rank calls it; the one that is given the
// folder writes.
class Metrics {
 public:
  Metrics(const Inputs& inputs, const RunFolder* folder, parallel::Group ranks);

  void record_step(const StepStats& stats, double seconds);
  void record_validation(int64_t step, double loss);

 private:
  double sum_over_ranks(double value) const;

  const Job& job_;
  parallel::Group ranks_;
  double flops_per_token_;
  double peak_flops_;
  std::optional<OutputFile> steps_file_;
  std::optional<OutputFile> validation_file_;
  int64_t steps_since_log_ = 0;
  double seconds_since_log_ = 0;
};

}  // namespace switchyard::trainer

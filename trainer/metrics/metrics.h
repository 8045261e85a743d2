#pragma once

#include "base/progress.h"
#include "kernels/gpu/gpu.h"
#include "trainer/checkpoint/run_folder.h"
#include "trainer/metrics/routing_log.h"
#include "trainer/metrics/step_log.h"
#include "trainer/metrics/tensorboard.h"
#include "trainer/trainer.h"

namespace switchyard::trainer {

// The log lines, metrics.jsonl, validation.jsonl and TensorBoard. Every rank calls it; the one that
// is given the folder writes.
class Metrics {
 public:
  // `feed` is the trainer's, and must outlive this.
  Metrics(const Inputs& inputs, const Feed& feed, const RunFolder* folder, parallel::Group ranks);

  bool logs(int64_t step) const;
  // The times of the steps since the last log must include the wait for the device.
  void count_step(int64_t step, double seconds);
  void record_step(const StepStats& stats);
  void record_validation(int64_t step, const Losses& losses);
  void sync();  // Before a checkpoint, which a resume expects these rows with.

 private:
  struct Work {
    double tokens;
    double flops;
  };

  double sum_over_ranks(double value) const;
  Work take_work(double dropped);  // Of all ranks, since the last call.

  const Job& job_;
  parallel::Group ranks_;
  const Feed& feed_;
  models::TokenCounts logged_;  // What the feed had given at the last log.
  models::FlopCounter flops_;
  double feeds_per_token_;   // Ranks that split a model or a sequence take the same batch.
  const kernels::Gpu* gpu_;  // Null on a CPU.
  double peak_flops_;        // NaN if a card is unknown.
  std::optional<RoutingLog> routing_;
  std::optional<StepLog> steps_file_;
  std::optional<StepLog> validation_file_;
  std::optional<TensorBoard> board_;
  std::optional<switchyard::Progress> bar_;
  int64_t steps_since_log_ = 0;
  double seconds_since_log_ = 0;
};

}  // namespace switchyard::trainer

#pragma once

#include <functional>
#include <set>

#include "base/options.h"

namespace switchyard::parallel {

// What a layout has to divide.
struct Extents {
  int64_t experts;
  std::set<std::pair<std::string, int64_t>> heads;  // Each count, with the key that sets it.
  int64_t layers;
  int64_t vocabulary;
  int64_t seq_len;
  int64_t global_batch_size;
  std::vector<int64_t> dependent_layers;  // They need more of the previous layer than its result.
};

// Stages share the layers evenly, except that none starts with a dependent one.
int64_t first_layer_of(int64_t stage, int64_t stages, int64_t layers,
                       const std::vector<int64_t>& dependent_layers);

// The `parallelism` section of a job.
struct Degrees {
  enum class Reshard : uint8_t { kDefault, kAlways, kNever };
  enum class Schedule : uint8_t { k1F1B, kInterleaved1F1B, kGPipe };

  int64_t replicate = 1;
  int64_t shard = -1;
  Reshard reshard_after_forward = Reshard::kDefault;
  int64_t expert = 1;
  std::optional<int64_t> expert_chunks;
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t pipeline = 1;
  Schedule pipeline_schedule = Schedule::k1F1B;
  int64_t pipeline_microbatch_size = 1;
  int64_t pipeline_stages_per_rank = 2;

  void declare(Options& options);
  // Rejects a layout that does not fit, and lists the nearest that do and that the caller
  // `accepts`.
  using Filter = std::function<bool(const Degrees&, int64_t ranks)>;
  void check(int64_t ranks, const Extents& extents, const Filter& accepts) const;
  // These settings with every choice of degrees that fits.
  std::vector<Degrees> alternatives(int64_t ranks, const Extents& extents) const;
  // The flags that turn the degrees of `other` into these.
  std::string as_flags(const Degrees& other) const;

  int64_t fewest_ranks() const;
  // How many ways `ranks` split the batch.
  int64_t data(int64_t ranks) const { return ranks / (tensor * context * pipeline); }
  int64_t stages_per_rank() const;
  // The sequences of one forward pass.
  int64_t microbatch_size(int64_t local_batch_size) const {
    return pipeline > 1 ? pipeline_microbatch_size : local_batch_size;
  }
  bool reshards() const;
  // "shard 2, expert 2": the degrees above 1.
  std::string describe(int64_t ranks) const;
};

}  // namespace switchyard::parallel

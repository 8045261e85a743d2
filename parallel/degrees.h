#pragma once

#include <functional>

#include "base/options.h"

namespace switchyard::parallel {

// What a layout has to divide.
struct Extents {
  int64_t experts;
  int64_t kv_heads;
  int64_t layers;
  int64_t vocabulary;
  int64_t seq_len;
  int64_t global_batch_size;
};

// The `parallelism` section of a job.
struct Degrees {
  int64_t replicate = 1;
  int64_t shard = -1;
  std::string reshard_after_forward = "default";
  int64_t expert = 1;
  std::optional<int64_t> expert_chunks;
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t pipeline = 1;
  std::string pipeline_schedule = "1F1B";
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
  bool reshards() const;
  // "shard 2, expert 2": the degrees above 1.
  std::string describe(int64_t ranks) const;
};

}  // namespace switchyard::parallel

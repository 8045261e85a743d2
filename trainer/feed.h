#pragma once

#include <future>

#include "data/sample_order.h"
#include "models/model_size.h"
#include "parallel/comm/group.h"
#include "trainer/inputs.h"

namespace switchyard::trainer {

// One rank's part of a global batch, cut into passes.
using Microbatches = std::vector<data::Batch>;

// Brings a corpus to the device. For a GPU, a thread reads the next batch into pinned memory while
// the current one is used, and the copies are queued.
class Feed {
 public:
  // `ranks` each have their own sequences. With no order, the windows come in turn. `inputs` and
  // `corpus` must outlive this. Reading ahead stops at global batch `end`: by default, the last of
  // the job's steps, or with no order of its validation.
  Feed(const Inputs& inputs, const data::Corpus& corpus, std::optional<data::SampleOrder> order,
       const parallel::Group& ranks, std::optional<int64_t> end = {});
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;

  // The result depends on the argument alone, and is added to taken(). Positions stay on the host.
  Microbatches take(int64_t global_batch);
  int64_t end() const { return end_; }
  // Of all that has been taken. They are counted on the host, so no device is waited for.
  const models::TokenCounts& taken() const { return taken_; }
  // The share of each global batch that this rank takes.
  double fraction() const;

 private:
  Microbatches read(int64_t global_batch) const;

  const Inputs& inputs_;
  const data::Corpus& corpus_;
  std::optional<data::SampleOrder> order_;
  int64_t share_;
  int64_t first_;
  int64_t end_;
  models::TokenCounts taken_;
  int64_t ahead_index_ = -1;
  std::future<Microbatches> ahead_;
};

}  // namespace switchyard::trainer

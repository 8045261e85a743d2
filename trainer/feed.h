#pragma once

#include <future>

#include "data/sample_order.h"
#include "parallel/group.h"
#include "trainer/inputs.h"

namespace switchyard::trainer {

// One rank's part of a global batch, cut into passes.
using Microbatches = std::vector<data::Batch>;

// Brings a corpus to the device. For a GPU, a thread reads the next batch into pinned memory while
// the current one is used, and the copies are queued.
class Feed {
 public:
  // `ranks` each have their own sequences. With no order, the windows come in turn. `inputs` and
  // `corpus` must outlive this.
  Feed(const Inputs& inputs, const data::Corpus& corpus, std::optional<data::SampleOrder> order,
       const parallel::Group& ranks);
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;

  Microbatches take(int64_t global_batch);

 private:
  Microbatches read(int64_t global_batch) const;

  const Inputs& inputs_;
  const data::Corpus& corpus_;
  std::optional<data::SampleOrder> order_;
  int64_t share_;
  int64_t first_;
  int64_t ahead_index_ = -1;
  std::future<Microbatches> ahead_;
};

}  // namespace switchyard::trainer

#include "trainer/feed.h"

#include "kernels/gpu/pinned.h"

namespace switchyard::trainer {
namespace {

int64_t validation_batches(const Job& job, const data::Corpus& corpus) {
  const int64_t all = (corpus.num_windows() - 1) / job.training.global_batch_size + 1;
  return job.validation.steps > 0 ? std::min(all, job.validation.steps) : all;
}

void count_tokens(const data::Batch& batch, models::TokenCounts& counts) {
  const at::Tensor is_token_BS = batch.is_token_BS.defined()
                                     ? batch.is_token_BS.to(at::kDouble)
                                     : at::ones(batch.inputs_BS.sizes(), at::kDouble);
  if (batch.positions_BS.defined()) {
    counts.by_position_S.index_add_(0, batch.positions_BS.flatten(), is_token_BS.flatten());
  } else {
    counts.by_position_S += is_token_BS.sum(0);
  }
  counts.labelled += (batch.labels_BS != data::kIgnoredLabel).sum().item<double>();
}

}  // namespace

Feed::Feed(const Inputs& inputs, const data::Corpus& corpus, std::optional<data::SampleOrder> order,
           const parallel::Group& ranks, std::optional<int64_t> end)
    : inputs_(inputs),
      corpus_(corpus),
      order_(order),
      share_(inputs.job.training.global_batch_size / ranks.size()),
      first_(ranks.rank() * share_),
      end_(
          end.value_or(order ? inputs.job.training.steps : validation_batches(inputs.job, corpus))),
      taken_{at::zeros({corpus.seq_len()}, at::kDouble)} {}

double Feed::fraction() const {
  return static_cast<double>(share_) / static_cast<double>(inputs_.job.training.global_batch_size);
}

Microbatches Feed::take(int64_t global_batch) {
  Microbatches batches = ahead_index_ == global_batch ? ahead_.get() : read(global_batch);
  for (const data::Batch& batch : batches) count_tokens(batch, taken_);
  if (inputs_.device.is_cpu()) return batches;
  ahead_index_ = global_batch + 1 == end_ ? -1 : global_batch + 1;
  if (ahead_index_ >= 0) ahead_ = std::async(std::launch::async, &Feed::read, this, ahead_index_);
  for (data::Batch& batch : batches) {
    for (at::Tensor* x : {&batch.inputs_BS, &batch.labels_BS, &batch.is_token_BS}) {
      if (x->defined()) *x = x->to(x->options().device(inputs_.device), /*non_blocking=*/true);
    }
  }
  return batches;
}

Microbatches Feed::read(int64_t global_batch) const {
  int64_t cursor = global_batch * inputs_.job.training.global_batch_size + first_;
  Microbatches batches(share_ / inputs_.microbatch_size);
  for (data::Batch& batch : batches) {
    std::vector<int64_t> windows(inputs_.microbatch_size);
    for (int64_t& window : windows)
      window = order_ ? corpus_.window_of(cursor++, *order_) : cursor++;
    batch = corpus_.batch(windows);
    for (at::Tensor* x :
         {&batch.inputs_BS, &batch.labels_BS, &batch.positions_BS, &batch.is_token_BS}) {
      if (x->defined()) *x = kernels::pinned(*x, inputs_.device);
    }
  }
  return batches;
}

}  // namespace switchyard::trainer

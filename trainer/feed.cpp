#include "trainer/feed.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

namespace switchyard::trainer {
namespace {

at::Tensor pinned(const at::Tensor& x, at::Device device) {
  if (device.is_cpu()) return x;
  const c10::DeviceGuard its_context(device);  // Or a new thread would open the first card too.
  const at::Tensor copy = at::detail::empty_generic(
      x.sizes(), at::globalContext().getPinnedMemoryAllocator(device.type()),
      c10::DispatchKeySet(c10::DispatchKey::CPU), x.scalar_type(), std::nullopt);
  return copy.copy_(x);
}

}  // namespace

Feed::Feed(const Inputs& inputs, const data::Corpus& corpus, std::optional<data::SampleOrder> order,
           const parallel::Group& ranks)
    : inputs_(inputs),
      corpus_(corpus),
      order_(order),
      share_(inputs.job.training.global_batch_size / ranks.size()),
      first_(ranks.rank() * share_) {}

Microbatches Feed::take(int64_t global_batch) {
  if (inputs_.device.is_cpu()) return read(global_batch);
  Microbatches batches = ahead_index_ == global_batch ? ahead_.get() : read(global_batch);
  ahead_index_ = global_batch + 1;
  ahead_ = std::async(std::launch::async, &Feed::read, this, ahead_index_);
  for (data::Batch& batch : batches) {
    for (at::Tensor* x : {&batch.inputs_BS, &batch.labels_BS})
      *x = x->to(x->options().device(inputs_.device), /*non_blocking=*/true);
  }
  return batches;
}

Microbatches Feed::read(int64_t global_batch) const {
  int64_t cursor = global_batch * inputs_.job.training.global_batch_size + first_;
  Microbatches batches(share_ / inputs_.microbatch_size);
  for (data::Batch& batch : batches) {
    std::vector<int64_t> windows(inputs_.microbatch_size);
    for (int64_t& window : windows) window = order_ ? order_->window(cursor++) : cursor++;
    batch = corpus_.batch(windows);
    for (at::Tensor* x : {&batch.inputs_BS, &batch.labels_BS}) *x = pinned(*x, inputs_.device);
  }
  return batches;
}

}  // namespace switchyard::trainer

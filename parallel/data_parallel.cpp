#include "parallel/data_parallel.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "kernels/optimizer.h"

namespace switchyard::parallel {
namespace {

// "model.layers.3." for what is inside an item of a list, and empty otherwise.
std::string_view block_of(std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    const size_t end = name.find_first_not_of("0123456789", dot + 1);
    if (end > dot + 1 && end < name.size() && name[end] == '.') return name.substr(0, end + 1);
  }
  return {};
}

class GradientReady final : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit GradientReady(std::function<void()> notify) : notify_(std::move(notify)) {}
  void operator()(const Tensor&) override { notify_(); }

 private:
  std::function<void()> notify_;
};

}  // namespace

std::vector<nn::FlatBuffer> allocate_flat_buffers(nn::Module& model,
                                                  const at::TensorOptions& options) {
  const std::vector<nn::NamedParameter> all = model.named_parameters();
  std::vector<nn::FlatBuffer> buffers;
  for (auto begin = all.begin(); begin != all.end();) {
    const auto end = std::find_if(begin, all.end(), [&](const nn::NamedParameter& parameter) {
      return block_of(parameter.name) != block_of(begin->name);
    });
    for (const nn::Sharding sharding : {nn::Sharding::kReplicated, nn::Sharding::kByExpert}) {
      std::vector<nn::NamedParameter> members;
      std::copy_if(begin, end, std::back_inserter(members),
                   [&](const nn::NamedParameter& p) { return p.slot->sharding() == sharding; });
      if (!members.empty()) buffers.emplace_back(std::move(members), options);
    }
    begin = end;
  }
  return buffers;
}

GradientReducer::GradientReducer(std::vector<nn::FlatBuffer>& buffers, const Mesh& mesh) {
  for (nn::FlatBuffer& buffer : buffers) {
    buffer.allocate_gradients();
    const bool experts = buffer.parameters()[0].slot->sharding() == nn::Sharding::kByExpert;
    Bucket& bucket = buckets_.emplace_front(&buffer, experts ? mesh.expert_replicas : mesh.data);
    for (const auto& [name, slot] : buffer.parameters()) {
      torch::autograd::impl::set_post_acc_grad_hooks(
          **slot, std::make_unique<GradientReady>([this, &bucket] {
            if (bucket.pending == 0) return;
            if (--bucket.pending == 0) start_complete_buckets();
          }));
    }
  }
}

GradientReducer::~GradientReducer() {
  for (const Bucket& bucket : buckets_) {
    for (const auto& [name, slot] : bucket.buffer->parameters()) {
      torch::autograd::impl::set_post_acc_grad_hooks(**slot, nullptr);
    }
  }
}

void GradientReducer::zero() {
  for (const Bucket& bucket : buckets_) bucket.buffer->gradients().zero_();
}

void GradientReducer::expect_last_backward() {
  for (Bucket& bucket : buckets_) bucket.pending = bucket.buffer->parameters().size();
}

// Strictly in order, so that all ranks issue the same collectives whatever autograd does.
void GradientReducer::start_complete_buckets() {
  for (; started_ < buckets_.size() && buckets_[started_].pending == 0; ++started_) {
    Bucket& bucket = buckets_[started_];
    bucket.wait = bucket.replicas.start_all_sum(bucket.buffer->gradients());
  }
}

void GradientReducer::finish() {
  for (Bucket& bucket : buckets_) bucket.pending = 0;  // Some parameters may have had no gradient.
  start_complete_buckets();
  for (Bucket& bucket : buckets_) std::exchange(bucket.wait, nullptr)();
  started_ = 0;
}

Tensor GradientReducer::squared_norm_share() const {
  Tensor sum = at::zeros({}, buckets_.front().buffer->values().options().dtype(at::kDouble));
  for (const Bucket& bucket : buckets_) {
    if (bucket.replicas.rank() == 0) sum += kernels::sum_of_squares(bucket.buffer->gradients());
  }
  return sum;
}

}  // namespace switchyard::parallel

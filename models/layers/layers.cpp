#include "models/layers/layers.h"

#include "kernels/unrecorded.h"
#include "parallel/tensor_parallel.h"

namespace switchyard::models {

using enum nn::Sharding;

Tensor unallocated(at::IntArrayRef shape) { return at::empty(shape, at::kMeta); }

Tensor scaled(const Tensor& x, const nn::Attr<double>& factor) {
  return *factor == 1 ? x : x * *factor;
}

Embedding::Embedding(int64_t count, int64_t width, std::optional<int64_t> padding,
                     parallel::Axis tensor)
    : weight(add_parameter("weight", unallocated({count, width}), kByOutput)),
      padding_(add_attr("padding", padding.value_or(-1))),
      tensor_(std::move(tensor)) {}

Tensor Embedding::forward(const Tensor& ids) const {
  Tensor rows = parallel::look_up(weight, ids, tensor_);
  if (weight.is_always_float32()) rows = rows.to(at::kFloat);  // It may be stored in fewer bits.
  if (*padding_ >= 0) rows = at::where((ids == *padding_).unsqueeze(-1), rows.detach(), rows);
  return tensor_.scatter_sum(rows, 1);
}

Linear::Linear(int64_t inputs, int64_t outputs, nn::Sharding sharding, bool has_bias,
               parallel::Axis tensor)
    : LinearLayer(*this, add_parameter("weight", unallocated({outputs, inputs}), sharding)),
      tensor_(std::move(tensor)) {
  if (!has_bias) return;
  bias_ =
      &add_parameter("bias", unallocated({outputs}), sharding == kByInput ? kReplicated : sharding)
           .start_at(0);
}

Tensor Linear::forward(const Tensor& x) const {
  Tensor y = multiply(x);
  if (weight.sharding() == kByInput) y = tensor_.scatter_sum(y, 1);
  return bias_ ? y + **bias_ : y;
}

Tensor rms_normed(const Tensor& x, const nn::Attr<double>& eps) {
  const Tensor wide = x.to(at::kFloat);
  return wide * at::rsqrt(wide.square().mean(-1, true) + *eps);
}

RmsNorm::RmsNorm(int64_t width, double eps, parallel::Axis channels, bool is_centred)
    : weight_(add_parameter("weight", unallocated({width}),
                            channels.size() > 1 ? kByOutput : kReplicated)
                  .start_at(is_centred ? 0 : 1)),
      eps_(add_attr("eps", eps)),
      is_centred_(add_attr("is_centred", is_centred)),
      channels_(std::move(channels)) {}

Tensor RmsNorm::forward(const Tensor& x) const {
  if (channels_.size() == 1 && kernels::unrecorded::suits({x, *weight_}))
    return kernels::unrecorded::rms_norm(x, *is_centred_ ? *weight_ + 1 : *weight_, *eps_);
  const Tensor wide = x.to(at::kFloat);
  Tensor mean_square = wide.square().mean(-1, true);
  if (channels_.size() > 1) mean_square = channels_.stack(mean_square).mean(0);
  const Tensor normed = wide * at::rsqrt(mean_square + *eps_);
  // In 16 bits, 1 would swallow a small weight.
  if (*is_centred_) return (normed * (weight_->to(at::kFloat) + 1)).to(x.scalar_type());
  return *weight_ * normed.to(x.scalar_type());
}

std::unique_ptr<TokenLayer> make_norm(const ModelConfig& config) {
  if (config.make_norm) return config.make_norm(config);
  return std::make_unique<RmsNorm>(config.hidden_size, config.norm_eps, parallel::Axis(),
                                   config.centres_norms);
}

Mlp::Mlp(const ModelConfig& config, int64_t width, const parallel::Axis& tensor)
    : tensor_(tensor),
      activation_(config, *this),
      gate_proj_(add_child<Linear>("gate_proj", config.hidden_size, width, kByOutput,
                                   config.dense_has_biases)),
      up_proj_(add_child<Linear>("up_proj", config.hidden_size, width, kByOutput,
                                 config.dense_has_biases)),
      down_proj_(add_child<Linear>("down_proj", width, config.hidden_size, kByInput,
                                   config.dense_has_biases, tensor)) {}

Tensor Mlp::forward(const Tensor& x_BSD) const {
  const Tensor all_BSD = tensor_.gather(x_BSD, 1);
  const Tensor gate_BSF = gate_proj_(all_BSD);
  return down_proj_(activation_(gate_BSF, up_proj_(all_BSD)));
}

}  // namespace switchyard::models

#include "models/layers.h"

#include "kernels/matmul.h"

namespace switchyard::models {
namespace {

// (a, b) becomes (a cos - b sin, b cos + a sin). Written with a flip, it is one fused kernel.
Tensor rotate(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin) {
  const Tensor halves = x_BSHd.unflatten(-1, {2, -1});
  return (halves * cos + halves.flip(-2) * sin).flatten(-2);
}

}  // namespace

Tensor unallocated(at::IntArrayRef shape) { return at::empty(shape, at::kMeta); }

Embedding::Embedding(int64_t count, int64_t width, std::optional<int64_t> padding)
    : weight(add_parameter("weight", unallocated({count, width}))),
      padding_(add_attr("padding", padding.value_or(-1))) {}

Tensor Embedding::forward(const Tensor& ids) const {
  return at::embedding(*weight, ids, *padding_);
}

Linear::Linear(int64_t inputs, int64_t outputs)
    : Projection(add_parameter("weight", unallocated({outputs, inputs}))) {}

Tensor Linear::forward(const Tensor& x) const { return kernels::linear(x, *weight); }

RmsNorm::RmsNorm(int64_t width, double eps)
    : weight_(add_parameter("weight", unallocated({width}))), eps_(add_attr("eps", eps)) {}

Tensor RmsNorm::forward(const Tensor& x) const {
  const Tensor wide = x.to(at::kFloat);
  const Tensor unit = wide * at::rsqrt(wide.square().mean(-1, true) + *eps_);
  return *weight_ * unit.to(x.scalar_type());
}

Rope::Rope(const ModelConfig& config, int64_t positions, at::Device device) {
  const auto options = at::TensorOptions(at::kFloat).device(device);
  const Tensor exponents = at::arange(0, config.head_dim, 2, options) / config.head_dim;
  const Tensor frequencies = at::pow(config.rope_theta, exponents).reciprocal();
  const Tensor angles = at::arange(positions, options).view({-1, 1, 1, 1}) * frequencies;
  cos = angles.cos();
  sin = at::cat({-angles.sin(), angles.sin()}, 2);
}

Attention::Attention(const ModelConfig& config)
    : head_dim_(add_attr("head_dim", config.head_dim)),
      q_proj_(add_child<Linear>("q_proj", config.hidden_size, config.num_heads * config.head_dim)),
      k_proj_(
          add_child<Linear>("k_proj", config.hidden_size, config.num_kv_heads * config.head_dim)),
      v_proj_(
          add_child<Linear>("v_proj", config.hidden_size, config.num_kv_heads * config.head_dim)),
      o_proj_(add_child<Linear>("o_proj", config.num_heads * config.head_dim, config.hidden_size)),
      q_norm_(add_child<RmsNorm>("q_norm", config.head_dim, config.norm_eps)),
      k_norm_(add_child<RmsNorm>("k_norm", config.head_dim, config.norm_eps)) {}

Tensor Attention::forward(const Tensor& x_BSD, const Tensor& cos, const Tensor& sin) const {
  const auto heads = [&](const Tensor& x) { return x.unflatten(-1, {-1, *head_dim_}); };
  const Tensor q_BSHd = rotate(q_norm_(heads(q_proj_(x_BSD))), cos, sin);
  const Tensor k_BSHd = rotate(k_norm_(heads(k_proj_(x_BSD))), cos, sin);
  const Tensor v_BSHd = heads(v_proj_(x_BSD));
  const Tensor y_BHSd = at::scaled_dot_product_attention(
      q_BSHd.transpose(1, 2), k_BSHd.transpose(1, 2), v_BSHd.transpose(1, 2), /*attn_mask=*/{},
      /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{}, /*enable_gqa=*/true);
  return o_proj_(y_BHSd.transpose(1, 2).flatten(2));
}

}  // namespace switchyard::models

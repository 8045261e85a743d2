#include "models/layers.h"

#include "kernels/matmul.h"
#include "parallel/tensor_parallel.h"

namespace switchyard::models {
namespace {

using enum nn::Sharding;

// (a, b) becomes (a cos - b sin, b cos + a sin). Written with a flip, it is one fused kernel.
Tensor rotate(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin) {
  const Tensor halves = x_BSHd.unflatten(-1, {2, -1});
  return (halves * cos + halves.flip(-2) * sin).to(x_BSHd.scalar_type()).flatten(-2);
}

}  // namespace

Tensor unallocated(at::IntArrayRef shape) { return at::empty(shape, at::kMeta); }

Embedding::Embedding(int64_t count, int64_t width, std::optional<int64_t> padding,
                     parallel::Axis tensor)
    : weight(add_parameter("weight", unallocated({count, width}), kByOutput)),
      padding_(add_attr("padding", padding.value_or(-1))),
      tensor_(std::move(tensor)) {}

Tensor Embedding::forward(const Tensor& ids) const {
  Tensor rows = parallel::look_up(weight, ids, tensor_);
  if (*padding_ >= 0) rows = at::where((ids == *padding_).unsqueeze(-1), rows.detach(), rows);
  return tensor_.scatter_sum(rows, 1);
}

Linear::Linear(int64_t inputs, int64_t outputs, nn::Sharding sharding)
    : Projection(add_parameter("weight", unallocated({outputs, inputs}), sharding)) {}

Tensor Linear::forward(const Tensor& x) const { return kernels::linear(x, *weight); }

RmsNorm::RmsNorm(int64_t width, double eps)
    : weight_(add_parameter("weight", unallocated({width})).start_at(1)),
      eps_(add_attr("eps", eps)) {}

Tensor RmsNorm::forward(const Tensor& x) const {
  const Tensor wide = x.to(at::kFloat);
  const Tensor unit = wide * at::rsqrt(wide.square().mean(-1, true) + *eps_);
  return *weight_ * unit.to(x.scalar_type());
}

Rope::Rope(const ModelConfig& config, const Tensor& positions) {
  const auto options = positions.options().dtype(at::kFloat);
  const Tensor exponents = at::arange(0, config.head_dim, 2, options) / config.head_dim;
  const Tensor frequencies = at::pow(config.rope_theta, exponents).reciprocal();
  const Tensor angles = positions.unflatten(-1, {-1, 1, 1, 1}) * frequencies;
  cos = angles.cos();
  sin = at::cat({-angles.sin(), angles.sin()}, -2);
}

Attention::Attention(const ModelConfig& config, parallel::SequenceSplit split)
    : split_(std::move(split)),
      head_dim_(add_attr("head_dim", config.head_dim)),
      q_proj_(add_child<Linear>("q_proj", config.hidden_size, config.num_heads * config.head_dim,
                                kByOutput)),
      k_proj_(add_child<Linear>("k_proj", config.hidden_size, config.num_kv_heads * config.head_dim,
                                kByOutput)),
      v_proj_(add_child<Linear>("v_proj", config.hidden_size, config.num_kv_heads * config.head_dim,
                                kByOutput)),
      o_proj_(add_child<Linear>("o_proj", config.num_heads * config.head_dim, config.hidden_size,
                                kByInput)),
      q_norm_(add_child<RmsNorm>("q_norm", config.head_dim, config.norm_eps)),
      k_norm_(add_child<RmsNorm>("k_norm", config.head_dim, config.norm_eps)) {}

Tensor Attention::forward(const Tensor& x_BSD, const Tensor& cos, const Tensor& sin,
                          const Tensor& positions_BS) const {
  const Tensor all_BSD = split_.tensor.gather(x_BSD, 1);
  const auto heads = [&](const Tensor& x) { return x.unflatten(-1, {-1, *head_dim_}); };
  const Tensor q_BSHd = rotate(q_norm_(heads(q_proj_(all_BSD))), cos, sin);
  const Tensor k_BSHd = rotate(k_norm_(heads(k_proj_(all_BSD))), cos, sin);
  const Tensor v_BSHd = heads(v_proj_(all_BSD));
  const Tensor y_BSHd =
      parallel::causal_attention(q_BSHd, k_BSHd, v_BSHd, split_.context, {positions_BS});
  return split_.tensor.scatter_sum(o_proj_(y_BSHd.flatten(2)), 1);
}

}  // namespace switchyard::models

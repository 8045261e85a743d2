#include "models/layers/delta_net.h"

#include "kernels/recurrent/causal_conv.h"
#include "kernels/recurrent/delta_rule.h"

namespace switchyard::models {
namespace {

// All that decoding keeps, whatever the length.
struct DeltaNetCache {
  Tensor inputs_BKC;  // The convolution's last.
  Tensor state_BHde;
};

Tensor as_heads(const Tensor& x_BSN, int64_t count) { return x_BSN.unflatten(2, {count, -1}); }

Tensor l2_normalized(const Tensor& x, double scale) {
  constexpr double kEps = 1e-6;
  const Tensor wide = x.to(at::kFloat);
  return (wide * (at::rsqrt(wide.square().sum(-1, true) + kEps) * scale)).to(x.scalar_type());
}

}  // namespace

MixerSpec delta_net_spec(const DeltaNetConfig& net) {
  return {.kind = "linear",
          .name = "linear_attn",
          .make =
              [net](const ModelConfig& config, const LayerConfig& /*layer*/,
                    const parallel::SequenceSplit& split) {
                return std::make_unique<GatedDeltaNet>(net, config, split);
              },
          .isolates_documents = true,
          .splits_context = true,
          .splits_positions = true,
          .heads = {{"linear_num_key_heads", net.key_heads}},
          .cost = {.multiply_adds = 3 * net.all_values() * net.key_dim,
                   .saved_costly = net.all_values(),
                   .saved_cheap = net.channels(),
                   .redistributed = net.channels() + net.all_values(),
                   .gpu_workspace = net.value_heads *
                                    kernels::delta_rule_workspace(net.key_dim, net.value_dim)}};
}

// A new layer's heads forget at rates from 1 to 16, in steps from 0.001 to 0.1, as in the paper.
GatedDeltaNet::GatedDeltaNet(const DeltaNetConfig& net, const ModelConfig& config,
                             const parallel::SequenceSplit& split)
    : Mixer(split),
      net_(net),
      by_heads_(split),
      step_bias_(add_parameter("dt_bias", unallocated({net.value_heads}))
                     .start_between(std::log(0.001), std::log(0.1))
                     .save_float32()),
      log_rate_(add_parameter("A_log", unallocated({net.value_heads}))
                    .start_between(0, std::log(16))
                    .save_float32()) {
  if (net.key_heads % split.size() != 0) std::swap(repeating_, by_heads_.context);
  const auto add_projection = [&](const char* name, int64_t outputs) {
    in_proj_.push_back(&add_child<Linear>(name, config.hidden_size, outputs));
  };
  if (net.groups_projections) {
    add_projection("in_proj_qkvz", net.channels() + net.all_values());
    add_projection("in_proj_ba", 2 * net.value_heads);
  } else {
    add_projection("in_proj_qkv", net.channels());
    add_projection("in_proj_z", net.all_values());
    add_projection("in_proj_b", net.value_heads);
    add_projection("in_proj_a", net.value_heads);
  }
  conv_ = &add_child<nn::Module>("conv1d").add_parameter(
      "weight", unallocated({net.channels(), 1, net.taps}));
  norm_ = &add_child<RmsNorm>("norm", net.value_dim, config.norm_eps);
  out_proj_ = &add_child<Linear>("out_proj", net.all_values(), config.hidden_size);
}

GatedDeltaNet::Projected GatedDeltaNet::project(const Tensor& x_BSD) const {
  const auto output = [&](size_t index) { return (*in_proj_[index])(x_BSD); };
  if (net_.groups_projections) {
    const int64_t values = net_.all_values() / net_.key_heads;
    const auto qkvz = as_heads(output(0), net_.key_heads)
                          .split_with_sizes({net_.key_dim, net_.key_dim, values, values}, -1);
    const auto ba = as_heads(output(1), net_.key_heads).chunk(2, -1);
    return {join_heads({qkvz[0], qkvz[1], qkvz[2]}), as_heads(qkvz[3].flatten(2), net_.value_heads),
            ba[0].flatten(2), ba[1].flatten(2)};
  }
  Tensor qkv_BSC = output(0);
  if (split().size() > 1) {
    std::vector<Tensor> qkv = split_channels(qkv_BSC, 2, 1);
    for (Tensor& x : qkv) x = as_heads(x, net_.key_heads);
    qkv_BSC = join_heads(qkv);
  }
  return {qkv_BSC, as_heads(output(1), net_.value_heads), output(2), output(3)};
}

Tensor GatedDeltaNet::to_heads(const Tensor& x_BsH) const {
  return parallel::gather_chunks(by_heads_.to_heads(x_BsH), repeating_);
}

Tensor GatedDeltaNet::join_heads(at::TensorList qkv_BsH) const {
  std::vector<Tensor> own;
  for (const Tensor& x : qkv_BsH) own.push_back(to_heads(x).flatten(2));
  return at::cat(own, 2);
}

// Into queries, keys and values, of the heads that one of so many ranks has.
std::vector<Tensor> GatedDeltaNet::split_channels(const Tensor& x, int64_t dim,
                                                  int64_t ranks) const {
  const int64_t keys = net_.all_keys() / ranks;
  return x.split_with_sizes({keys, keys, net_.all_values() / ranks}, dim);
}

Tensor GatedDeltaNet::convolve(const Tensor& x_BSC, const Span& span, Tensor* past_BKC) const {
  Tensor w_CK = (*conv_)->squeeze(1);
  if (by_heads_.size() > 1) {
    std::vector<Tensor> parts = split_channels(w_CK, 0, 1);
    for (Tensor& part : parts) part = by_heads_.own_heads(part);
    w_CK = at::cat(parts);
  }
  if (past_BKC == nullptr) return kernels::causal_conv_silu(x_BSC, w_CK, span.positions_BS);
  const Tensor x_BNC = past_BKC->defined() ? at::cat({*past_BKC, x_BSC}, 1) : x_BSC;
  *past_BKC = x_BNC.slice(1, std::max<int64_t>(x_BNC.size(1) + 1 - net_.taps, 0)).clone();
  return kernels::causal_conv_silu(x_BNC, w_CK).slice(1, -x_BSC.size(1));
}

Tensor GatedDeltaNet::compute(const Tensor& x_BSD, const Span& span) const {
  DeltaNetCache* cache = span.cache != nullptr ? &span.cache->state<DeltaNetCache>() : nullptr;
  const auto [qkv_BSC, gate_BSHe, beta_BSH, step_BSH] = project(x_BSD);
  const int64_t ranks = by_heads_.size();
  std::vector<Tensor> qkv = split_channels(
      convolve(qkv_BSC, span, cache != nullptr ? &cache->inputs_BKC : nullptr), 2, ranks);
  for (size_t i = 0; i < qkv.size(); ++i)
    qkv[i] = as_heads(qkv[i], (i < 2 ? net_.key_heads : net_.value_heads) / ranks);
  const Tensor log_decay_BSH =
      -log_rate_->exp() * at::softplus(step_BSH.to(at::kFloat) + *step_bias_);
  const auto [y_BSHe, state_BHde] =
      kernels::gated_delta_rule({.q_BSGd = l2_normalized(qkv[0], 1 / std::sqrt(net_.key_dim)),
                                 .k_BSGd = l2_normalized(qkv[1], 1),
                                 .v_BSHe = qkv[2],
                                 .log_decay_BSH = to_heads(log_decay_BSH),
                                 .beta_BSH = to_heads(beta_BSH.to(at::kFloat).sigmoid()),
                                 .positions_BS = span.positions_BS,
                                 .state_BHde = cache != nullptr ? cache->state_BHde : Tensor()});
  if (cache != nullptr) cache->state_BHde = state_BHde;
  const Tensor own_BSHe = by_heads_.from_heads(parallel::own_chunks(y_BSHe, repeating_));
  return (*out_proj_)(((*norm_)(own_BSHe)*at::silu(gate_BSHe)).flatten(2));
}

}  // namespace switchyard::models

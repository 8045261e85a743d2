// A gated delta network (Yang et al., arXiv:2412.06464), as Qwen3-Next has it: a short convolution
// over queries, keys and values, the delta rule, and a gated norm.
//
// Ranks that share a sequence each project their own positions, and then trade those for whole
// sequences of some heads. G heads of keys, H of values.
#pragma once

#include "models/mixer.h"

namespace switchyard::models {

struct DeltaNetConfig {
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t taps;
  // Two projections, whose outputs are grouped by key head, take the place of four.
  bool groups_projections;

  int64_t all_keys() const { return key_heads * key_dim; }
  int64_t all_values() const { return value_heads * value_dim; }
  int64_t channels() const { return 2 * all_keys() + all_values(); }  // Of the convolution.
};

MixerSpec delta_net_spec(const DeltaNetConfig& net);

class GatedDeltaNet final : public Mixer, public nn::BuiltIn {
 public:
  GatedDeltaNet(const DeltaNetConfig& net, const ModelConfig& config,
                const parallel::SequenceSplit& split = {});

 private:
  struct Projected {
    Tensor qkv_BSC;  // All positions of this rank's heads. The rest is of its own positions.
    Tensor gate_BSHe;
    Tensor beta_BSH;  // These two are before their activations.
    Tensor step_BSH;
  };

  Tensor compute(const Tensor& x_BSD, const Span& span) const override;
  Projected project(const Tensor& x_BSD) const;
  Tensor to_heads(const Tensor& x_BsH) const;
  Tensor join_heads(at::TensorList qkv_BsH) const;
  std::vector<Tensor> split_channels(const Tensor& x, int64_t dim, int64_t ranks) const;
  Tensor convolve(const Tensor& x_BSC, const Span& span, Tensor* past_BKC) const;

  DeltaNetConfig net_;
  parallel::SequenceSplit by_heads_;
  // If the heads cannot be split over the context ranks, each of those computes all of them.
  parallel::Axis repeating_;
  std::vector<Linear*> in_proj_;
  nn::Parameter* conv_;
  nn::Parameter& step_bias_;
  nn::Parameter& log_rate_;
  RmsNorm* norm_;
  Linear* out_proj_;
};

}  // namespace switchyard::models

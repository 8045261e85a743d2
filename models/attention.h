#pragma once

#include "kernels/attention.h"
#include "models/mixer.h"

namespace switchyard::models {

// Causal self-attention of any kind.
class Attention : public Mixer {
 protected:
  Attention(const LayerConfig& layer, parallel::SequenceSplit split, double scale);

  int64_t window() const { return *window_; }
  // softmax(scale q k) v within the layer's window, as [B, S, H * d]. It fills and uses the cache.
  Tensor attend(const Tensor& q_BSHd, Tensor k_BSGd, Tensor v_BSGd, const Span& span,
                const Tensor& sinks_H = {}) const;

 private:
  nn::Attr<int64_t>& window_;
  nn::Attr<double>& scale_;
};

// What AttentionConfig describes.
class GroupedQueryAttention final : public Attention, public nn::BuiltIn {
 public:
  GroupedQueryAttention(const ModelConfig& config, const LayerConfig& layer,
                        const parallel::SequenceSplit& split = {});

 private:
  Tensor compute(const Tensor& x_BSD, const Span& span) const override;
  Tensor heads(Tensor x_BSN, const RmsNorm* norm) const;
  Tensor own_frequencies(const Tensor& table) const;

  nn::Attr<int64_t>& head_dim_;
  nn::Attr<bool>& norms_each_head_;
  nn::Attr<bool>& is_gated_;
  nn::Attr<int64_t>& first_frequency_;  // Of this layer's, in the tables of RoPE.
  nn::Attr<int64_t>& frequencies_;
  nn::Attr<double>* clip_ = nullptr;
  nn::Attr<double>* value_eps_ = nullptr;  // If the values are normed.
  Linear& q_proj_;
  Linear& k_proj_;
  Linear* v_proj_;
  Linear& o_proj_;
  RmsNorm* q_norm_ = nullptr;
  RmsNorm* k_norm_ = nullptr;
  nn::Parameter* sinks_ = nullptr;
};

}  // namespace switchyard::models

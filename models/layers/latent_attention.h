// Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434, section 2.1). Queries, keys and
// values are expanded from narrow latents. Only some of a head's channels turn with the position,
// and for the keys all heads share those.
#pragma once

#include "models/attention.h"
#include "models/layers/indexer.h"

namespace switchyard::models {

struct LatentConfig {
  std::optional<int64_t> query_rank;  // Without one, queries come straight from the input.
  int64_t kv_rank;
  bool is_interleaved;                   // RoPE pairs neighbouring channels.
  std::optional<IndexerConfig> indexer;  // It needs a query_rank.
};

class LatentAttention final : public Attention, public nn::BuiltIn {
 public:
  LatentAttention(const LatentConfig& latent, const ModelConfig& config, const LayerConfig& layer,
                  const parallel::SequenceSplit& split = {});

  Tensor select(const Tensor& x_BSD, const Span& span) const override;

 private:
  Tensor query_latent(const Tensor& x_BSD) const;
  Tensor compute(const Tensor& x_BSD, const Span& span) const override;
  Tensor attend_expanded(const Tensor& q_BSHd, const Tensor& latent_BNr, const Tensor& turned_BN1d,
                         const Span& span) const;
  Tensor attend_to_latents(const Tensor& q_BSHd, const Tensor& past_BN1r,
                           const Tensor& up_Nr) const;

  nn::Attr<int64_t>& plain_dim_;  // Of a query or key: the channels that do not turn.
  nn::Attr<int64_t>& rope_dim_;
  nn::Attr<int64_t>& value_dim_;
  nn::Attr<bool>& is_interleaved_;
  Linear* q_a_proj_;
  RmsNorm* q_a_norm_;
  Linear& q_b_proj_;
  Linear& kv_a_proj_;
  RmsNorm& kv_a_norm_;
  Linear& kv_b_proj_;
  Linear& o_proj_;
  Indexer* indexer_ = nullptr;
};

}  // namespace switchyard::models

// The lightning indexer of sparse attention (DeepSeek-V3.2, arXiv:2512.02556, section 2.1), which
// selects the keys that each query sees. No gradient of the language model's loss reaches it, so
// its weights are frozen.
#pragma once

#include "models/mixer.h"

namespace switchyard::models {

struct IndexerConfig {
  int64_t heads;
  int64_t head_dim;
  int64_t top_k;
  bool is_interleaved;  // RoPE pairs neighbouring channels.
};

class Indexer final : public nn::Module, public nn::BuiltIn {
 public:
  Indexer(const IndexerConfig& config, int64_t hidden_size, int64_t query_rank);

  // See Mixer::select(). `query_latent` is called only if there are more keys than it may select.
  Tensor select(const Tensor& x_BSD, const std::function<Tensor()>& query_latent, const Span& span,
                const parallel::SequenceSplit& split) const;

 private:
  IndexerConfig config_;
  Linear& wq_b_;
  Linear& wk_;
  nn::Module& k_norm_;
  nn::Parameter& k_gain_;
  nn::Parameter& k_bias_;
  Linear& weights_proj_;
};

}  // namespace switchyard::models

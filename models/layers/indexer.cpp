#include "models/layers/indexer.h"

#include "kernels/gpu/pinned.h"
#include "kernels/sparse_attention.h"

namespace switchyard::models {

Indexer::Indexer(const IndexerConfig& config, int64_t hidden_size, int64_t query_rank)
    : config_(config),
      wq_b_(add_child<Linear>("wq_b", query_rank, config.heads * config.head_dim)),
      wk_(add_child<Linear>("wk", hidden_size, config.head_dim)),
      k_norm_(add_child<nn::Module>("k_norm")),
      k_gain_(k_norm_.add_parameter("weight", unallocated({config.head_dim})).start_at(1)),
      k_bias_(k_norm_.add_parameter("bias", unallocated({config.head_dim})).start_at(0)),
      weights_proj_(add_child<Linear>("weights_proj", hidden_size, config.heads)) {
  for (const auto& [name, slot] : named_parameters()) slot->freeze();
}

// The published scores have two more factors, which are positive and so change no order.
Tensor Indexer::select(const Tensor& x_BSD, const std::function<Tensor()>& query_latent,
                       const Span& span, const parallel::SequenceSplit& split) const {
  constexpr double kEps = 1e-6;
  const auto turn = [&](const Tensor& x_BSHd) {
    const auto own = [&](const Tensor& table) {
      return table.chunk(split.tensor.size(), -4)[split.tensor.rank()];
    };
    return rotate_first(x_BSHd, own(span.cos), own(span.sin), config_.is_interleaved);
  };
  const Tensor k_BSd = at::layer_norm(wk_(x_BSD), config_.head_dim, *k_gain_, *k_bias_, kEps);
  Tensor k_BNd = split.gather(turn(k_BSd.unsqueeze(2)).squeeze(2));
  if (span.cache != nullptr) k_BNd = span.cache->values.append(k_BNd, 0);
  const int64_t keys = k_BNd.size(1);
  if (keys <= config_.top_k) return {};

  const Tensor last_BS = split.own(
      at::arange(keys - x_BSD.size(1) * split.size(), keys, x_BSD.options().dtype(at::kLong))
          .unsqueeze(0));
  const Tensor first_BS =
      span.positions_BS.defined()
          ? last_BS - split.own(kernels::queue_copy(span.positions_BS, x_BSD.device()))
          : at::zeros_like(last_BS);
  const Tensor q_BSHd = turn(wq_b_(query_latent()).unflatten(-1, {config_.heads, -1}));
  return split.tensor.gather(
      kernels::select_keys(q_BSHd, k_BNd, weights_proj_(x_BSD), first_BS, last_BS, config_.top_k),
      1);
}

}  // namespace switchyard::models

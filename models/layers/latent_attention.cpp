#include "models/layers/latent_attention.h"

namespace switchyard::models {

using enum nn::Sharding;

LatentAttention::LatentAttention(const LatentConfig& latent, const ModelConfig& config,
                                 const LayerConfig& layer, const parallel::SequenceSplit& split)
    : Attention(layer, split, config.rope.softmax_gain / std::sqrt(config.head_dim)),
      plain_dim_(add_attr("plain_dim", config.head_dim - config.rope.dim)),
      rope_dim_(add_attr("rope_dim", config.rope.dim)),
      value_dim_(add_attr("value_dim", config.value_dim)),
      is_interleaved_(add_attr("is_interleaved", latent.is_interleaved)),
      q_a_proj_(latent.query_rank
                    ? &add_child<Linear>("q_a_proj", config.hidden_size, *latent.query_rank,
                                         kReplicated, config.attention.has_biases)
                    : nullptr),
      q_a_norm_(latent.query_rank ? &add_child<RmsNorm>("q_a_layernorm", *latent.query_rank,
                                                        config.attention.latent_eps)
                                  : nullptr),
      q_b_proj_(add_child<Linear>(latent.query_rank ? "q_b_proj" : "q_proj",
                                  latent.query_rank.value_or(config.hidden_size),
                                  config.num_heads * config.head_dim, kByOutput)),
      kv_a_proj_(add_child<Linear>("kv_a_proj_with_mqa", config.hidden_size,
                                   latent.kv_rank + config.rope.dim, kReplicated,
                                   config.attention.has_biases)),
      kv_a_norm_(add_child<RmsNorm>("kv_a_layernorm", latent.kv_rank, config.attention.latent_eps)),
      kv_b_proj_(add_child<Linear>(
          "kv_b_proj", latent.kv_rank,
          config.num_heads * (config.head_dim - config.rope.dim + config.value_dim), kByOutput)),
      o_proj_(add_child<Linear>("o_proj", config.num_heads * config.value_dim, config.hidden_size,
                                kByInput, config.attention.has_biases, split.tensor)) {
  if (latent.indexer)
    indexer_ = &add_child<Indexer>("indexer", *latent.indexer, config.hidden_size,
                                   latent.query_rank.value_or(0));
}

Tensor LatentAttention::query_latent(const Tensor& x_BSD) const {
  return q_a_proj_ ? (*q_a_norm_)((*q_a_proj_)(x_BSD)) : x_BSD;
}

Tensor LatentAttention::select(const Tensor& x_BSD, const Span& span) const {
  return indexer_->select(x_BSD, [&] { return query_latent(x_BSD); }, span, split());
}

// Tensor-parallel ranks gather the latents, which are narrower than the input.
Tensor LatentAttention::compute(const Tensor& x_BSD, const Span& span) const {
  const int64_t plain_dim = *plain_dim_;
  const int64_t rope_dim = *rope_dim_;
  const auto turn = [&](const Tensor& x) {
    return (*is_interleaved_ ? rotate_interleaved : rotate)(x, span.cos, span.sin);
  };
  const auto split_off_rope = [&](const Tensor& x) {
    return x.split_with_sizes({x.size(-1) - rope_dim, rope_dim}, -1);
  };

  const Tensor q_BSr = tensor().gather(query_latent(x_BSD), 1);
  const auto q = split_off_rope(q_b_proj_(q_BSr).unflatten(-1, {-1, plain_dim + rope_dim}));
  const Tensor q_BSHd = at::cat({q[0], turn(q[1])}, -1);

  const auto kv = split_off_rope(tensor().gather(kv_a_proj_(x_BSD), 1));
  const Tensor latent_BSr = kv_a_norm_(kv[0]);
  const Tensor turned_BS1d = turn(kv[1].unsqueeze(2));
  if (span.cache == nullptr) return o_proj_(attend_expanded(q_BSHd, latent_BSr, turned_BS1d, span));

  Tensor past_BN1r =
      span.cache->keys.append(at::cat({latent_BSr.unsqueeze(2), turned_BS1d}, -1), window());
  Tensor keys_BSK = span.keys_BSK;
  if (keys_BSK.defined() && x_BSD.size(1) == 1) {  // A lone query reads only the keys that it sees.
    const Tensor index_BK11 = std::exchange(keys_BSK, {}).mT().unsqueeze(3).to(at::kLong);
    past_BN1r = past_BN1r.take_along_dim(index_BK11, 1);
  }
  const auto past = split_off_rope(past_BN1r);
  if (const auto up = x_BSD.size(1) == 1 ? kv_b_proj_.fold(past[0]) : std::nullopt) {
    const Tensor seen_BN1r = up->x.is_same(past[0]) ? past_BN1r : at::cat({up->x, past[1]}, -1);
    return o_proj_(attend_to_latents(q_BSHd, seen_BN1r, up->weight));
  }
  return o_proj_(attend_expanded(q_BSHd, past[0].squeeze(2), past[1], {.keys_BSK = keys_BSK}));
}

Tensor LatentAttention::attend_expanded(const Tensor& q_BSHd, const Tensor& latent_BNr,
                                        const Tensor& turned_BN1d, const Span& span) const {
  const auto kv = kv_b_proj_(latent_BNr)
                      .unflatten(-1, {-1, *plain_dim_ + *value_dim_})
                      .split_with_sizes({*plain_dim_, *value_dim_}, -1);
  const Tensor k_BNHd = at::cat({kv[0], turned_BN1d.expand({-1, -1, q_BSHd.size(2), -1})}, -1);
  return attend(q_BSHd, k_BNHd, kv[1], span);
}

// q (W c) = (q W) c, and likewise for the values, so the past need not be expanded.
Tensor LatentAttention::attend_to_latents(const Tensor& q_BSHd, const Tensor& past_BN1r,
                                          const Tensor& up_Nr) const {
  const auto up_Hdr =
      up_Nr.unflatten(0, {q_BSHd.size(2), -1}).split_with_sizes({*plain_dim_, *value_dim_}, 1);
  const auto q = q_BSHd.split_with_sizes({*plain_dim_, *rope_dim_}, -1);
  const Tensor q_BSHr = at::cat({at::einsum("bshd,hdr->bshr", {q[0], up_Hdr[0]}), q[1]}, -1);
  const Tensor y_BSHr = attend(q_BSHr, past_BN1r, past_BN1r, {}).view_as(q_BSHr);
  return at::einsum("bshr,hdr->bshd", {y_BSHr.slice(-1, 0, -*rope_dim_), up_Hdr[1]}).flatten(2);
}

}  // namespace switchyard::models

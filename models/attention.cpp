#include "models/attention.h"

#include "kernels/unrecorded.h"

namespace switchyard::models {

using enum nn::Sharding;
using Norm = AttentionConfig::Norm;

namespace {

// Where many heads share their keys, as in latent attention, the general kernel's tiles are faster.
bool is_one_query_of_all(const Tensor& q_BSHd, const Tensor& k_BNGd, const Tensor& v_BNGe,
                         const Span& span) {
  constexpr int64_t kMostHeadsPerGroup = 8;
  return q_BSHd.size(1) == 1 && q_BSHd.size(2) <= kMostHeadsPerGroup * k_BNGd.size(2) &&
         !span.positions_BS.defined() && !span.keys_BSK.defined() && k_BNGd.stride(-1) == 1 &&
         v_BNGe.stride(-1) == 1;
}

bool has_window_rope(const ModelConfig& config, const LayerConfig& layer) {
  return layer.window > 0 && config.window_rope;
}

}  // namespace

MixerSpec attention_spec(const ModelConfig& config, MixerSpec::Factory make) {
  return {.make = std::move(make),
          .isolates_documents = true,
          .splits_context = true,
          .heads = {{"num_key_value_heads", config.num_kv_heads}},
          .cost = {
              .multiply_adds_per_position = config.num_heads * (config.head_dim + config.value_dim),
              .saved_costly = config.num_heads * config.value_dim,
              .saved_cheap = (config.num_heads + config.num_kv_heads) * config.head_dim,
              .exchanged = config.num_kv_heads * (config.head_dim + config.value_dim)}};
}

MixerSpec default_mixer(const ModelConfig& config) {
  MixerSpec spec = attention_spec(config, [](const auto&... arguments) {
    return std::make_unique<GroupedQueryAttention>(arguments...);
  });
  if (config.make_attention) {  // It may mix positions by other means than attend().
    spec.make = config.make_attention;
    spec.splits_context = false;
    spec.isolates_documents = false;
  }
  return spec;
}

Attention::Attention(const LayerConfig& layer, parallel::SequenceSplit split, double scale)
    : Mixer(std::move(split)),
      window_(add_attr("window", layer.window)),
      scale_(add_attr("scale", scale)) {}

Tensor Attention::attend(const Tensor& q_BSHd, Tensor k_BSGd, Tensor v_BSGd, const Span& span,
                         const Tensor& sinks_H) const {
  if (span.positions_BS.defined()) note_isolated_documents();
  if (span.cache != nullptr) {
    k_BSGd = span.cache->keys.append(k_BSGd, *window_);
    v_BSGd = span.cache->values.append(v_BSGd, *window_);
  }
  if (kernels::unrecorded::suits({q_BSHd}) && is_one_query_of_all(q_BSHd, k_BSGd, v_BSGd, span) &&
      split().context.size() == 1 && (window() == 0 || k_BSGd.size(1) <= window()))
    return kernels::unrecorded::attend(q_BSHd, k_BSGd, v_BSGd, *scale_, sinks_H);
  const kernels::AttentionOptions options{.positions_BN = span.positions_BS,
                                          .scale = static_cast<double>(*scale_),
                                          .window = *window_,
                                          .sinks_H = sinks_H,
                                          .keys_BSK = span.keys_BSK};
  return parallel::causal_attention(q_BSHd, k_BSGd, v_BSGd, split().context, options).flatten(2);
}

GroupedQueryAttention::GroupedQueryAttention(const ModelConfig& config, const LayerConfig& layer,
                                             const parallel::SequenceSplit& split)
    : Attention(layer, split, config.attention.scale.value_or(1 / std::sqrt(config.head_dim))),
      head_dim_(add_attr("head_dim", config.head_dim)),
      norms_each_head_(add_attr("norms_each_head", config.attention.qk_norm == Norm::kEachHead)),
      is_gated_(add_attr("is_gated", config.attention.is_gated)),
      first_frequency_(
          add_attr("first_frequency", has_window_rope(config, layer) ? config.rope.dim / 2 : 0)),
      frequencies_(add_attr(
          "frequencies",
          (has_window_rope(config, layer) ? config.window_rope.value_or(config.rope) : config.rope)
                  .dim /
              2)),
      q_proj_(add_child<Linear>("q_proj", config.hidden_size,
                                config.num_heads * config.head_dim * (*is_gated_ ? 2 : 1),
                                kByOutput, config.attention.has_biases)),
      k_proj_(add_child<Linear>("k_proj", config.hidden_size, config.num_kv_heads * config.head_dim,
                                kByOutput, config.attention.has_biases)),
      v_proj_(config.attention.values_are_keys
                  ? nullptr
                  : &add_child<Linear>("v_proj", config.hidden_size,
                                       config.num_kv_heads * config.head_dim, kByOutput,
                                       config.attention.has_biases)),
      o_proj_(add_child<Linear>(
          "o_proj", config.num_heads * config.head_dim, config.hidden_size, kByInput,
          config.attention.has_biases && !config.attention.omits_output_bias, split.tensor)) {
  const AttentionConfig& own = config.attention;
  const auto add_norm = [&](const char* name, int64_t count) {
    const bool is_each = own.qk_norm == Norm::kEachHead;
    return &add_child<RmsNorm>(name, (is_each ? 1 : count) * config.head_dim, config.norm_eps,
                               is_each ? parallel::Axis() : split.tensor, config.centres_norms);
  };
  if (own.qk_norm != Norm::kNone) {
    q_norm_ = add_norm("q_norm", config.num_heads);
    k_norm_ = add_norm("k_norm", config.num_kv_heads);
  }
  if (own.norms_values) value_eps_ = &add_attr("value_eps", config.norm_eps);
  if (own.clip) clip_ = &add_attr("clip", *own.clip);
  if (own.has_sinks) sinks_ = &add_parameter("sinks", unallocated({config.num_heads}), kByOutput);
}

Tensor GroupedQueryAttention::heads(Tensor x_BSN, const RmsNorm* norm) const {
  if (norm && !*norms_each_head_) x_BSN = (*norm)(x_BSN);
  Tensor x_BSHd = x_BSN.unflatten(-1, {-1, *head_dim_});
  if (norm && *norms_each_head_) x_BSHd = (*norm)(x_BSHd);
  return clip_ ? x_BSHd.clamp(-**clip_, **clip_) : x_BSHd;
}

Tensor GroupedQueryAttention::own_frequencies(const Tensor& table) const {
  if (table.size(-1) == *frequencies_) return table;
  return table.narrow(-1, *first_frequency_, *frequencies_).contiguous();
}

Tensor GroupedQueryAttention::compute(const Tensor& x_BSD, const Span& span) const {
  const Tensor all_BSD = tensor().gather(x_BSD, 1);
  const Tensor cos = own_frequencies(span.cos);
  const Tensor sin = own_frequencies(span.sin);
  Tensor q_BSN = q_proj_(all_BSD);
  Tensor gate_BSN;
  if (*is_gated_) {
    const auto both = q_BSN.unflatten(-1, {-1, 2 * *head_dim_}).chunk(2, -1);
    q_BSN = both[0].flatten(2);
    gate_BSN = both[1].flatten(2);
  }
  const Tensor q_BSHd = rotate_first(heads(q_BSN, q_norm_), cos, sin);
  const Tensor k_BSN = k_proj_(all_BSD);
  const Tensor k_BSGd = rotate_first(heads(k_BSN, k_norm_), cos, sin);
  Tensor v_BSGd = heads(v_proj_ ? (*v_proj_)(all_BSD) : k_BSN, nullptr);
  if (value_eps_) v_BSGd = rms_normed(v_BSGd, *value_eps_).to(v_BSGd.scalar_type());
  const Tensor y_BSN = attend(q_BSHd, k_BSGd, v_BSGd, span, sinks_ ? **sinks_ : Tensor());
  return o_proj_(*is_gated_ ? y_BSN * gate_BSN.sigmoid() : y_BSN);
}

}  // namespace switchyard::models

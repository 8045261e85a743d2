#include "models/language_model.h"

#include "data/corpus.h"
#include "kernels/matmul.h"
#include "parallel/tensor_parallel.h"

namespace switchyard::models {

std::unique_ptr<LanguageModel> build_model(const ModelConfig& config,
                                           const std::vector<ModelTransform>& transforms,
                                           const parallel::SequenceSplit& split) {
  std::unique_ptr<LanguageModel> model(new LanguageModel(config, split));
  for (const ModelTransform& transform : config.transforms) transform(*model);
  for (const ModelTransform& transform : transforms) transform(*model);
  return model;
}

LanguageModel::LanguageModel(ModelConfig config, const parallel::SequenceSplit& split)
    : config_(std::move(config)),
      tensor_(split.tensor),
      embedding_scale_(add_attr("embedding_scale", config_.embedding_scale)),
      logit_scale_(add_attr("logit_scale", 1 / config_.logit_divisor)),
      body_(add_child<nn::Module>("model")),
      embedding_(body_.add_child<Embedding>("embed_tokens", config_.vocab_size, config_.hidden_size,
                                            config_.pad_token, tensor_)) {
  auto& layers = body_.add_child<nn::Module>("layers");
  for (int64_t i = 0; i < std::ssize(config_.layers); ++i) {
    blocks_.push_back(&layers.add_child<Block>(std::to_string(i), config_, i, split));
  }
  norm_ = &body_.adopt_child("norm", make_norm(config_));
  if (config_.has_prediction_layer())
    prediction_layer_ = &body_.add_child<PredictionLayer>("prediction", config_);
  if (!config_.tie_embeddings) {
    head_ = &add_child<Linear>("lm_head", config_.hidden_size, config_.vocab_size,
                               nn::Sharding::kByOutput);
  }
}

std::vector<nn::NamedParameter> LanguageModel::embedding_parameters() {
  return embedding_.named_parameters("model.embed_tokens.");
}

std::vector<nn::NamedParameter> LanguageModel::block_parameters(int64_t layer) {
  return blocks_.at(layer)->named_parameters("model.layers." + std::to_string(layer) + ".");
}

std::vector<nn::NamedParameter> LanguageModel::head_parameters() {
  std::vector<nn::NamedParameter> all = norm_->named_parameters("model.norm.");
  if (head_) std::ranges::move(head_->named_parameters("lm_head."), std::back_inserter(all));
  if (prediction_layer_) {
    std::ranges::move(prediction_layer_->named_parameters(PredictionLayer::kPath),
                      std::back_inserter(all));
  }
  return all;
}

Tensor LanguageModel::embed(const Tensor& ids_BS) const {
  return scaled(embedding_(ids_BS), embedding_scale_);
}

Decoded LanguageModel::run_blocks(Tensor x_BSD, BlockContext context, BlockRunner& runner,
                                  int64_t first, int64_t end) const {
  struct Differentiable {
    Tensor x_BSD;
    Tensor sums_N;
  };
  Decoded decoded{std::move(x_BSD)};
  for (int64_t layer = first; layer < end; ++layer) {
    BlockOutput out;
    const auto forward = [&] {
      out = blocks_[layer]->forward(decoded.x_BSD, context, runner);
      return compile::to_tensors(Differentiable{out.x_BSD, out.sums_N});
    };
    const auto results = compile::from_tensors<Differentiable>(
        runner.with_weights ? runner.with_weights(layer, forward) : forward());
    decoded.x_BSD = results.x_BSD;
    context.keys_BSK = out.keys_BSK;
    if (blocks_[layer]->router())
      decoded.routing.push_back({layer, results.sums_N, out.load_E, out.dropped});
  }
  return decoded;
}

Decoded LanguageModel::decode(const Tensor& ids_BS, BlockRunner& runner,
                              const Tensor& positions_BS) const {
  const Rope rope(config_, positions_BS.defined() ? positions_BS.to(device())
                                                  : at::arange(ids_BS.size(1), device()));
  return run_blocks(embed(ids_BS), {rope, positions_BS}, runner, 0, config_.num_layers);
}

Tensor LanguageModel::extend(const Tensor& ids_BS, KvCache& cache) const {
  const at::NoGradGuard no_grad;
  BlockRunner runner(config_);
  const int64_t first = std::exchange(cache.length, cache.length + ids_BS.size(1));
  const Rope rope(config_, at::arange(first, cache.length, device()));
  return run_blocks(embed(ids_BS), {.rope = rope, .cache = &cache}, runner, 0, config_.num_layers)
      .x_BSD;
}

// The head is linear, so scaling its input scales the logits.
Tensor LanguageModel::final_norm(const Tensor& x_BSD) const {
  return scaled((*norm_)(x_BSD), logit_scale_);
}

Tensor LanguageModel::logits(const Tensor& x_BSD) const {
  const Tensor normed_BSD = tensor_.gather(final_norm(x_BSD), 1);
  return kernels::soft_capped(
      head_ ? (*head_)(normed_BSD) : kernels::linear(normed_BSD, *embedding_.weight),
      config_.logit_cap);
}

Operands LanguageModel::fold_head(const Tensor& normed_BSD) const {
  const Tensor normed_TD = normed_BSD.flatten(0, 1);
  if (!head_) return {normed_TD, *embedding_.weight};
  TORCH_CHECK(
      !head_->has_hooks(nn::HookKind::kForward) && !head_->has_hooks(nn::HookKind::kGradient),
      "the loss never forms the logits that lm_head's hooks would see; call logits()");
  const std::optional<Operands> folded = head_->fold(normed_TD);
  TORCH_CHECK(
      folded,
      "the loss needs lm_head as one matmul; give its Projection a fold(), or leave the head out");
  return *folded;
}

Tensor LanguageModel::loss_of_normed(const Tensor& normed_BSD, const Tensor& labels_BS) const {
  const Operands head = fold_head(tensor_.gather(normed_BSD, 1));
  return parallel::cross_entropy(head.x, head.weight, head_weight().first_index(),
                                 labels_BS.flatten(), data::kIgnoredLabel, config_.logit_cap,
                                 tensor_);
}

Tensor LanguageModel::loss(const HeadInput& in) const {
  return loss_of_normed(final_norm(in.x_BSD), in.labels_BS);
}

Tensor LanguageModel::prediction_input(const PredictionLayer::Input& in) const {
  return prediction_layer_->before_block({(*norm_)(in.hidden_BSD), in.embedded_BSD});
}

Tensor LanguageModel::prediction_loss(const HeadInput& in) const {
  return loss_of_normed(scaled(prediction_layer_->after_block(in.x_BSD), logit_scale_),
                        in.labels_BS);
}

TokenScores LanguageModel::score(const HeadInput& in) const {
  const Operands head = fold_head(tensor_.gather(final_norm(in.x_BSD), 1));
  const auto [log_probs_T, log_sums_T] =
      parallel::log_probs(head.x, head.weight, head_weight().first_index(), in.labels_BS.flatten(),
                          data::kIgnoredLabel, config_.logit_cap, tensor_);
  return {log_probs_T.view_as(in.labels_BS), log_sums_T.view_as(in.labels_BS)};
}

Operands LanguageModel::whole_head(const Tensor& x_BSD) const {
  const Operands head = fold_head(final_norm(x_BSD));
  return {head.x, parallel::gather_matrix(head.weight, config_.vocab_size, tensor_)};
}

}  // namespace switchyard::models

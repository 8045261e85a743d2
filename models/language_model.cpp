#include "models/language_model.h"

#include "data/corpus.h"
#include "kernels/matmul.h"
#include "parallel/tensor_parallel.h"

namespace switchyard::models {

LanguageModel::LanguageModel(ModelConfig config, const parallel::SequenceSplit& split)
    : config_(std::move(config)),
      tensor_(split.tensor),
      embedding_scale_(add_attr("embedding_scale", config_.embedding_scale)),
      logit_scale_(add_attr("logit_scale", 1 / config_.logit_divisor)),
      body_(add_child<nn::Module>("model")),
      embedding_(body_.add_child<Embedding>("embed_tokens", config_.vocab_size, config_.hidden_size,
                                            config_.pad_token, tensor_)) {
  auto& layers = body_.add_child<nn::Module>("layers");
  for (int64_t i = 0; i < config_.num_layers; ++i) {
    blocks_.push_back(&layers.add_child<Block>(std::to_string(i), config_, i, split));
  }
  norm_ = &body_.add_child<RmsNorm>("norm", config_.hidden_size, config_.norm_eps);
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
  if (head_ != nullptr) all.push_back({"lm_head.weight", &head_->weight});
  return all;
}

Tensor LanguageModel::embed(const Tensor& ids_BS) const {
  return scaled(embedding_(ids_BS), embedding_scale_);
}

Decoded LanguageModel::decode(const Tensor& ids_BS, BlockRunner& runner,
                              const Tensor& positions_BS) const {
  const Rope rope(config_, positions_BS.defined() ? positions_BS.to(device())
                                                  : at::arange(ids_BS.size(1), device()));
  Decoded decoded{embed(ids_BS)};
  for (Block* block : blocks_) {
    const BlockOutput out = block->forward(decoded.x_BSD, rope, runner, positions_BS);
    decoded.x_BSD = out.x_BSD;
    if (block->router()) decoded.sums_N.push_back(out.sums_N);
  }
  return decoded;
}

Tensor LanguageModel::extend(const Tensor& ids_BS, KvCache& cache) const {
  const at::NoGradGuard no_grad;
  BlockRunner runner(config_);
  const int64_t first = std::exchange(cache.length, cache.length + ids_BS.size(1));
  const Rope rope(config_, at::arange(first, cache.length, device()));
  Tensor x_BSD = embed(ids_BS);
  for (size_t i = 0; i < blocks_.size(); ++i)
    x_BSD = blocks_[i]->extend(x_BSD, rope, cache.layers[i], runner);
  return x_BSD;
}

// The head is linear, so scaling its input scales the logits.
Tensor LanguageModel::head_input(const Tensor& x_BSD) const {
  return tensor_.gather(scaled((*norm_)(x_BSD), logit_scale_), 1);
}

Tensor LanguageModel::logits(const Tensor& x_BSD) const {
  const Tensor normed_BSD = head_input(x_BSD);
  return head_ ? (*head_)(normed_BSD) : kernels::linear(normed_BSD, *embedding_.weight);
}

Tensors LanguageModel::loss(const Tensors& x_and_labels) const {
  TORCH_CHECK(!head_ || !(head_->has_hooks(nn::HookKind::kForward) ||
                          head_->has_hooks(nn::HookKind::kGradient)),
              "the loss never forms the logits that lm_head's hooks would see; call logits()");
  TORCH_CHECK(!head_ || !head_->packed, "the loss needs lm_head as floats; call logits()");
  const Tensor normed_TD = head_input(x_and_labels[0]).flatten(0, 1);
  return {parallel::cross_entropy(head_ ? head_->rounded(normed_TD) : normed_TD,
                                  head_ ? head_->weight : embedding_.weight,
                                  x_and_labels[1].flatten(), data::kIgnoredLabel, tensor_)};
}

}  // namespace switchyard::models

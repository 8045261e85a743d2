#include "models/language_model.h"

#include "data/corpus.h"
#include "kernels/matmul.h"
#include "parallel/tensor_parallel.h"

namespace switchyard::models {

LanguageModel::LanguageModel(ModelConfig config, const parallel::SequenceSplit& split)
    : config_(std::move(config)),
      tensor_(split.tensor),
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

Decoded LanguageModel::decode(const Tensor& ids_BS, BlockRunner& runner,
                              const Tensor& positions_BS) const {
  const Rope rope(config_, positions_BS.defined() ? positions_BS.to(device())
                                                  : at::arange(ids_BS.size(1), device()));
  Tensor x_BSD = embed(ids_BS);
  Tensors aux_losses;
  Tensors loads;
  for (Block* block : blocks_) {
    const BlockOutput out = block->forward(x_BSD, rope, runner, positions_BS);
    x_BSD = out.x_BSD;
    aux_losses.push_back(out.aux_loss);
    loads.push_back(out.load_E);
  }
  return {x_BSD, at::stack(aux_losses).mean(), at::stack(loads)};
}

Tensor LanguageModel::logits(const Tensor& x_BSD) const {
  const Tensor normed_BSD = tensor_.gather((*norm_)(x_BSD), 1);
  return head_ ? (*head_)(normed_BSD) : kernels::linear(normed_BSD, *embedding_.weight);
}

Tensors LanguageModel::loss(const Tensors& x_and_labels) const {
  TORCH_CHECK(!head_ || !(head_->has_hooks(nn::HookKind::kForward) ||
                          head_->has_hooks(nn::HookKind::kGradient)),
              "the loss never forms the logits that lm_head's hooks would see; call logits()");
  const Tensor normed_TD = tensor_.gather((*norm_)(x_and_labels[0]), 1).flatten(0, 1);
  return {parallel::cross_entropy(normed_TD, head_ ? head_->weight : embedding_.weight,
                                  x_and_labels[1].flatten(), data::kIgnoredLabel, tensor_)};
}

}  // namespace switchyard::models

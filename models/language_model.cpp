#include "models/language_model.h"

#include "data/corpus.h"
#include "kernels/matmul.h"

namespace switchyard::models {

LanguageModel::LanguageModel(ModelConfig config)
    : config_(std::move(config)),
      body_(add_child<nn::Module>("model")),
      embedding_(body_.add_child<Embedding>("embed_tokens", config_.vocab_size, config_.hidden_size,
                                            config_.pad_token)) {
  auto& layers = body_.add_child<nn::Module>("layers");
  for (int64_t i = 0; i < config_.num_layers; ++i) {
    blocks_.push_back(&layers.add_child<Block>(std::to_string(i), config_, i));
  }
  norm_ = &body_.add_child<RmsNorm>("norm", config_.hidden_size, config_.norm_eps);
  if (!config_.tie_embeddings) {
    head_ = &add_child<Linear>("lm_head", config_.hidden_size, config_.vocab_size);
  }
}

Decoded LanguageModel::decode(const Tensor& ids_BS, BlockRunner& runner) const {
  const Rope rope(config_, ids_BS.size(1), device());
  Tensor x_BSD = embed(ids_BS);
  Tensors aux_losses;
  Tensors loads;
  for (Block* block : blocks_) {
    const BlockOutput out = block->forward(x_BSD, rope, runner);
    x_BSD = out.x_BSD;
    aux_losses.push_back(out.aux_loss);
    loads.push_back(out.load_E);
  }
  return {x_BSD, at::stack(aux_losses).mean(), at::stack(loads)};
}

Tensor LanguageModel::logits(const Tensor& x_BSD) const {
  const Tensor normed_BSD = (*norm_)(x_BSD);
  return head_ ? (*head_)(normed_BSD) : kernels::linear(normed_BSD, *embedding_.weight);
}

Tensors LanguageModel::loss(const Tensors& x_and_labels) const {
  const Tensor logits_TV = logits(x_and_labels[0].flatten(0, 1)).to(at::kFloat);
  return {at::cross_entropy_loss(logits_TV, x_and_labels[1].flatten(), /*weight=*/{},
                                 at::Reduction::Sum, data::kIgnoredLabel)};
}

}  // namespace switchyard::models

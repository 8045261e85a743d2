#pragma once

#include "models/block.h"

namespace switchyard::models {

struct Decoded {
  Tensor x_BSD;     // Before the final norm.
  Tensor aux_loss;  // The mean over layers of Routing::aux_loss.
  Tensor load_LE;   // Tokens per layer and expert.
};

// A decoder-only language model. Its parameters have Hugging Face's names, except that a layer's
// experts are stacked in one tensor.
class LanguageModel final : public nn::Module, public nn::BuiltIn {
 public:
  explicit LanguageModel(ModelConfig config);

  const ModelConfig& config() const { return config_; }
  at::Device device() const { return embedding_.weight->device(); }
  const std::vector<Block*>& blocks() const { return blocks_; }

  Tensor embed(const Tensor& ids_BS) const { return embedding_(ids_BS); }
  Decoded decode(const Tensor& ids_BS, BlockRunner& runner) const;
  Tensor logits(const Tensor& x_BSD) const;
  // From {x_BSD, labels_BS} to the cross-entropy, summed over the labels that are not ignored.
  Tensors loss(const Tensors& x_and_labels) const;

 private:
  ModelConfig config_;
  nn::Module& body_;
  Embedding& embedding_;
  std::vector<Block*> blocks_;
  RmsNorm* norm_;
  Linear* head_ = nullptr;  // Null when it is the embedding.
};

}  // namespace switchyard::models
